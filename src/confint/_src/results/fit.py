"""`Fit`: the coefficients of a regression, with its post-estimation methods and statistics."""

from typing import TYPE_CHECKING

from confint._src.base.argument_types import ColumnLike, DataLike, TermsArgument
from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.model.fit_statistics import GroupFit
from confint._src.model.reports import build_fit_report
from confint._src.model.residuals import build_ordered_sample_mask, compute_ordered_residuals
from confint._src.model.selection import EstimateSelection
from confint._src.postestimation.marginal_effects import compute_marginal_effects
from confint._src.postestimation.prediction_options import predict_new_rows
from confint._src.report.records import EstimateReport
from confint._src.results.estimates import Estimates, Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Fit(Estimates):
    """A fitted regression. With `by=`, `fit[group]` is that group's Fit, and has the statistics of a single fit."""

    __slots__ = ()

    def predict(
        self,
        new: DataLike,
        interval: str = "mean",
        *,
        method: str | None = None,
        level: float | None = None,
        side: str | None = None,
        offset: ColumnLike | None = None,
        exposure: ColumnLike | None = None,
    ) -> Estimates:
        """Predict the outcome at new rows, with intervals.

        Args:
            new: A table like the fit's data, or a matrix like its X. In a dict, a scalar applies to every row.
            interval: "mean" for the expected outcome, or "observation" for a new outcome.
            method: For "observation": "conformal", or "normal", the textbook prediction interval and the default
                for least squares under `vcov="classical"`.
            level: The confidence level; by default the fit's.
            side: The side of the intervals; by default the fit's.
            offset: The offset of the new rows; by default the fit's column or expression.
            exposure: The exposure of the new rows; by default the fit's column or expression.

        Returns:
            One prediction for each row of `new`.

        Raises:
            InvalidInputError: If an option is invalid, or `new` lacks a predictor.
            UnsupportedOptionError: If the model does not support the requested interval.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ dep_delay", ci.example("flights"))
            >>> predictions = fit.predict({"dep_delay": [0, 30, 60]})
        """
        table = predict_new_rows(
            self._selection, new, interval, method=method, level=level, side=side, offset=offset, exposure=exposure
        )
        return Estimates(table)

    def marginal_effects(self, *, null: float | None = None) -> Estimates:
        """Estimate the effect of each predictor on the expected outcome, averaged over the rows with their weights.

        A numeric predictor gets its derivative, through every term that it enters. A categorical predictor, or a
        column of 0 and 1, gets the difference from its reference level.

        Args:
            null: The effect that `p_value` tests, by default 0.

        Returns:
            The average marginal effects.

        Raises:
            UnsupportedOptionError: If the fit is not a regression.
            NotEstimableError: If it has separation, or has no predictor that varies.

        Examples:
            >>> import confint as ci
            >>> effects = ci.ols("arr_delay ~ dep_delay * origin", ci.example("flights")).marginal_effects()
        """
        return Estimates(compute_marginal_effects(self._table, self._selection.indices, null), group=self._group_index)

    def residuals(self) -> FloatArray:
        """Compute the response residuals: the outcome minus its fitted value.

        Returns:
            One residual for each row used, in the data's order. `used` identifies those rows.

        Raises:
            UnsupportedOptionError: If the fit is not a regression, or its data is unavailable or has no row order.

        Examples:
            >>> import confint as ci
            >>> residuals = ci.ols("arr_delay ~ dep_delay", ci.example("flights")).residuals()
        """
        return compute_ordered_residuals(self._selection)

    def plot(  # type: ignore[override]
        self,
        x: str | None = None,
        ax: "Axes | None" = None,
        *,
        terms: TermsArgument | None = None,
        method: str | None = None,
        span: tuple[float, float] | None = None,
    ) -> "Axes":
        """Plot the coefficients with their intervals or, given `x`, the fitted curve with its data and bands.

        Args:
            x: The predictor to plot along. The others are held at their median or most frequent level.
            ax: The Matplotlib axes to draw on.
            terms: Without `x`, the terms to show, in order. A dict also renames them.
            method: With `x`, the method of the band for a new observation, as in `predict`.
            span: With `x`, its minimum and maximum for the curve; by default the range of the data.

        Returns:
            The axes.

        Raises:
            InvalidInputError: If `x` or a term is unknown, or `span` is invalid.
            UnsupportedOptionError: If `terms` is passed with `x`, or `method` or `span` without it.

        Examples:
            >>> import confint as ci
            >>> ax = ci.ols("arr_delay ~ dep_delay", ci.example("flights").head(500)).plot("dep_delay")
        """
        from confint._src.postestimation.fit_plots import plot_fit  # loads Matplotlib

        return plot_fit(self._selection, x, ax, terms=terms, method=method, span=span)

    def plot_residuals(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the residuals against the fitted values, with their binned means.

        Args:
            ax: The Matplotlib axes to draw on.

        Returns:
            The axes.

        Raises:
            UnsupportedOptionError: If the fit is not a regression, or the data is unavailable.

        Examples:
            >>> import confint as ci
            >>> ax = ci.ols("arr_delay ~ dep_delay", ci.example("flights").head(500)).plot_residuals()
        """
        from confint._src.postestimation.fit_plots import plot_fit_residuals  # loads Matplotlib

        return plot_fit_residuals(self._selection, ax)

    @property
    def used(self) -> BoolArray:
        """For each row of the data, whether it is in the estimation sample."""
        return build_ordered_sample_mask(self._selection)

    @property
    def df_residual(self) -> float:
        """The residual degrees of freedom: n minus the rank of the design matrix."""
        return GroupFit.from_selection(self._selection, "df_residual").compute_residual_df()

    @property
    def sigma(self) -> float:
        """For a row of average weight: the residual standard deviation of least squares, or Huber's scale. Else NaN."""
        return GroupFit.from_selection(self._selection, "sigma").compute_residual_scale()

    @property
    def dispersion(self) -> float:
        """σ² of least squares, Pearson's estimate for gamma, α in μ + αμ² for the negative binomial. Else NaN."""
        return GroupFit.from_selection(self._selection, "dispersion").compute_dispersion()

    @property
    def r_squared(self) -> float:
        """R² of linear least squares: about the mean with an intercept, and about zero without, as in R. Else NaN."""
        return GroupFit.from_selection(self._selection, "r_squared").compute_r_squared()

    @property
    def log_likelihood(self) -> float:
        """The maximized log-likelihood; normal for least squares. NaN with `weights=` or without a full likelihood."""
        return GroupFit.from_selection(self._selection, "log_likelihood").compute_log_likelihood()

    @property
    def first_stage_f(self) -> float:
        """For `iv`, the instruments' F statistic under the fit's covariance; the minimum over the first stages."""
        return GroupFit.from_selection(self._selection, "first_stage_f").compute_first_stage_f()

    @property
    def hessian(self) -> FloatArray:
        """H, the summed Hessian of the loss, or the Jacobian of equations. Weights are scaled to a mean of 1."""
        return GroupFit.from_selection(self._selection, "hessian").compute_hessian()

    @property
    def score_covariance(self) -> FloatArray:
        """J, the summed outer products of the scores of rows or clusters. H⁻¹JH⁻ᵀ is HC0 or CR0."""
        return GroupFit.from_selection(self._selection, "score_covariance").compute_score_covariance()

    def _wrap_group(self, selection: EstimateSelection) -> Result:
        """Wrap the coefficients of one group in a `Fit`."""
        return Fit(*selection)

    def _build_report(self) -> EstimateReport:
        """Collect the values to print or export, with the fit statistics."""
        return build_fit_report(self._selection)
