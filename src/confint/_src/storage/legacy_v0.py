"""The migration of version 0, in which a pickle was the internal object graph of confint 0.1.0.

The old classes are replaced by inert records, which capture their state. Once a result's records are complete, they are
converted to a payload of version 1. This is the only module that knows the old names, and it never changes.
"""

from functools import cache, partial
from typing import Any, NamedTuple

from confint._src.storage.decoding import restore_result
from confint._src.storage.encoding import Encoder
from confint._src.storage.schema import RECORD_TYPES, load_definition, parse_fields


class _LegacyType(NamedTuple):
    """The record type of an old class, and its fields as `key` or `key=attribute`. Other attributes were caches."""

    tag: str
    fields: str
    is_tuple: bool = False  # a NamedTuple, whose fields were stored by position


_LEGACY_TYPES = {
    "results.estimates.Estimate": _LegacyType("estimate", "table=_analysis estimate_indices=_lines group_index=_group"),
    "results.estimates.Estimates": _LegacyType(
        "estimates", "table=_analysis estimate_indices=_lines group_index=_group"
    ),
    "results.fit.Fit": _LegacyType("fit", "table=_analysis estimate_indices=_lines group_index=_group"),
    "results.testing.Test": _LegacyType(
        "test", "hypotheses statistic restriction_count=restrictions df p_value method notes"
    ),
    "results.simulation.Simulation": _LegacyType(
        "simulation",
        (
            "title=_title labels=_labels truth=_truth values=_values is_scalar=_single frame_library=_library level "
            "method n notes"
        ),
    ),
    "results.table.Table": _LegacyType(
        "table", "title=_title row_names=_rows columns=_columns show=_show has_stars=_stars has_selected_terms=_picked"
    ),
    "report.columns.Column": _LegacyType("table_column", "name report=sheet estimate_indices=lines statistics"),
    "report.sheet.Sheet": _LegacyType(
        "report",
        (
            "title labels values group_sizes=sizes level side null method n dropped_counts=dropped facts notes "
            "is_ratio=ratio is_simultaneous=simultaneous"
        ),
    ),
    "results.analysis.Analysis": _LegacyType(
        "inference_table",
        (
            "metadata=heading interval_options=request interval_result=verdict terms group_indices=groups n "
            "covariance_source=products model=fitted interval_factory=reading method submodel_count=layers "
            "is_quiet=quiet linearization=origin simultaneous_family=jointly rank max_t_distribution=maximum "
            "effective_interval=rule values"
        ),
    ),
    "results.analysis.Heading": _LegacyType(
        "metadata",
        (
            "title frame_library=library dropped_counts=dropped group_labels=by index is_ratio=ratio "
            "noncomparable_terms=unlike"
        ),
    ),
    "results.analysis.Verdict": _LegacyType(
        "interval_result", "interval=rule diagnostics=notes failures", is_tuple=True
    ),
    "results.notes.Notes": _LegacyType("diagnostics", "entries is_general=general"),
    "results.analysis.Origin": _LegacyType(
        "linearization",
        "parent=base jacobian covariate_variance=noise covariate_df=noise_df is_linear=linear",
        is_tuple=True,
    ),
    "results.noise.Noise": _LegacyType(
        "covariate_variance", "partitions=ways within_group_variance=alone group_indices=groups"
    ),
    "results.noise.Gram": _LegacyType("covariate_gram", "sign is_one_way=one_way left right", is_tuple=True),
    "results.combining.Products": _LegacyType("derived_covariance", "linearization=origin"),
    "results.prediction._Products": _LegacyType("prediction_covariance", "groups=pieces size is_clustered=clustered"),
    "results.prediction._Piece": _LegacyType(
        "group_prediction",
        "estimate_indices=lines values whitened_contrasts=z matrix residual_variance=noise has_bounded_df=bounded",
        is_tuple=True,
    ),
    "results.replicates.Replicates": _LegacyType(
        "bootstrap_distribution",
        (
            "terms estimate values scheme interval_options=request unit_count=units is_estimable=wanted "
            "inherited_notes=inherited parameter_bounds=limits jackknife=left_out std_errors=errors inversion=inverted "
            "first_failure=failure"
        ),
    ),
    "resampling.schemes.LeftOut": _LegacyType("jackknife", "values strata multiplicities=copies", is_tuple=True),
    "intervals.rule.Request": _LegacyType("interval_options", "level side null", is_tuple=True),
    "intervals.rule.Settled": _LegacyType(
        "precomputed_interval", "estimate std_error df interval_options=request limits_and_p_values=answer description"
    ),
    "intervals.wald.Wald": _LegacyType("wald_interval", "estimate std_error df description"),
    "intervals.means.MeanRule": _LegacyType(
        "mean_interval", "estimate std_error df method population=known n sd skewness covariance_description=sandwich"
    ),
    "intervals.means.Known": _LegacyType("population", "sd bounds"),
    "intervals.proportions.ProportionRule": _LegacyType(
        "proportion_interval", "estimate std_error df n method covariance_description=errors"
    ),
    "intervals.order_statistics.QuantileRule": _LegacyType(
        "quantile_interval",
        (
            "estimate std_error df probabilities=levels order_statistics=ranked effective_sizes=size method "
            "covariance_description=errors estimate_indices=lines response=of"
        ),
    ),
    "intervals.recovered.Recovered": _LegacyType(
        "mover_interval", "estimate std_error df first second correlation kind"
    ),
    "intervals.mapped.Mapped": _LegacyType(
        "transformed_interval",
        "estimate std_error df inner function null is_increasing=rising description_suffix=remark",
    ),
    "intervals.bootstrap.BootstrapRule": _LegacyType(
        "bootstrap_interval",
        "estimate std_error df sorted_replicates=ordered method scheme parameter_bounds=limits acceleration scale",
    ),
    "intervals.bootstrap.InvertedRule": _LegacyType(
        "wild_inversion_interval",
        "estimate std_error df lengths error shift slope squares scheme parameter_bounds=limits",
    ),
    "intervals.simultaneous.Simultaneous": _LegacyType(
        "simultaneous_interval", "estimate std_error df inner max_t_distribution=maximum"
    ),
    "intervals.simultaneous.Maximum": _LegacyType(
        "max_t_distribution", "size name rank projections=reach weights=shares df", is_tuple=True
    ),
    "intervals.instruments.Instrumented": _LegacyType(
        "weak_instrument_interval",
        "estimate std_error df test test_indices=tests correlations is_anderson_rubin=pure description",
    ),
    "intervals.instruments.InstrumentTest": _LegacyType(
        "anderson_rubin_test",
        "effects covariances instrument_count=count df shrinkage first_stage_f=f estimate_indices=lines",
    ),
    "intervals.conformal.Conformal": _LegacyType(
        "conformal_interval",
        (
            "estimate std_error df scales=spread group_indices=groups scores lower_bound=floor is_count_outcome=whole "
            "advice"
        ),
    ),
    "data.ranks.Ranked": _LegacyType("order_statistics", "values cumulative_weights=ends n"),
    "estimators.model.Coefficients": _LegacyType("coefficient_intervals", "response_name=outcome event_counts=events"),
    "estimators.instruments._Reading": _LegacyType("iv_intervals", "response_name=outcome event_counts=events"),
    "estimators.regression._Tails": _LegacyType(
        "quantile_regression_intervals", "response_name=outcome event_counts=events"
    ),
    "estimators.means._Mean": _LegacyType("mean_intervals", "name population=known sd skewness"),
    "estimators.proportions._Proportion": _LegacyType("proportion_intervals", "successes n effective_sizes=size"),
    "estimators.quantiles._Quantiles": _LegacyType(
        "quantile_intervals", "probabilities=levels order_statistics=ranked estimates effective_sizes=sizes response=of"
    ),
    "estimators.ratios._Ratio": _LegacyType("ratio_intervals", "has_weak_denominator=shaky"),
    "results.fitted.Fitted": _LegacyType(
        "model",
        (
            "batches=solved failures n covariance_spec=choice is_weighted=weighted submodel_count=layers predictors "
            "covariance_batches=parts coefficient_table=assessment log_likelihoods between_group_covariance=shared "
            "partitions cluster_counts quadratic_forms=forms conformal_models=_spreads first_stage=strength"
        ),
    ),
    "results.fitted.Predictors": _LegacyType(
        "predictors",
        "numeric_columns=numbers categorical_columns=labels is_positional=positional offsets",
        is_tuple=True,
    ),
    "results.assessment.Part": _LegacyType("batch", "group_indices=members design solution terms=names", is_tuple=True),
    "results.assessment.Assessment": _LegacyType(
        "coefficient_table",
        (
            "terms group_indices=groups group_offsets=starts estimate std_error df n unit_counts=units "
            "is_perfect_fit=exact covariance_blocks=blocks description diagnostics=notes failures lags"
        ),
    ),
    "results.instruments.Strength": _LegacyType(
        "first_stage", "f test test_indices=tests correlations ignores_clusters=unclustered", is_tuple=True
    ),
    "results.conformal.Spread": _LegacyType(
        "conformal_model",
        (
            "whitening_matrix=roots direction center=centre blend floor is_count_outcome=whole scores sd "
            "min_index=least max_distance=farthest curvature"
        ),
        is_tuple=True,
    ),
    "covariance.choice.Choice": _LegacyType(
        "covariance_spec", "name cluster_names=ways time_name=time lags df default_name=default"
    ),
    "covariance.forms.Forms": _LegacyType("quadratic_forms", "partition_sums=parts whitened_covariance=products"),
    "covariance.sums.Sums": _LegacyType(
        "sandwich_sums",
        (
            "meat=squares satterthwaite_sums=traces off_diagonal_sum=overlap unit_leverage_share=alone "
            "unit_counts=units quadratic_forms=forms influence=deviations sign is_one_way=one_way lags "
            "nested_rank=nested absorbed_variance_fraction=lost has_approximate_leverage=approximate"
        ),
    ),
    "fitting.solution.Solution": _LegacyType(
        "solution",
        (
            "loss preconditioner=coordinates working_coefficients=coefficients whitening_matrix=roots "
            "coefficients=estimates n total_weight=weight loss_value=minimum leverage_tolerance=leverage_error "
            "score_tolerance=score_error is_perfect_fit=exact failures warnings=remarks null_loss_value=baseline "
            "separation_limits=limits nuisance pearson_statistic=pearson has_zero_curvature=flat breads "
            "classical_whitening_matrix=classical_roots has_rank_one_hessians=rank_one fixed_effects=absorbed stages"
        ),
    ),
    "fitting.coordinates.Coordinates": _LegacyType(
        "preconditioner",
        ("centers=origins response_centers=outcome_origins is_unaliased=kept bases aliases column_tolerances=rounding"),
    ),
    "fitting.absorbed.Absorbed": _LegacyType(
        "fixed_effects",
        "levels level_coefficients=effects rank is_rank_exact=exact_rank components first_group_index=first_group",
    ),
    "fitting.effects.Effects": _LegacyType(
        "level_coefficients", "values weights column_tolerances=rounding", is_tuple=True
    ),
    "data.levels.Levels": _LegacyType("fixed_effect_levels", "factors labels keys"),
    "data.design.Design": _LegacyType("design", "formula categories transforms=state first_stage"),
    "data.design.Category": _LegacyType("category", "levels omitted_index=omitted has_sum_coding=sums"),
    "data.formula.Formula": _LegacyType(
        "formula",
        (
            "response=outcome terms removed_columns=removed absorbed_factors=absorbed first_stage "
            "endogenous_count=endogenous"
        ),
    ),
    "data.formula.Factor": _LegacyType("factor", "name node coding"),
    "data.formula.Coding": _LegacyType("coding", "has_sum_coding=sums reference levels"),
    "data.expressions.Variable": _LegacyType("variable_node", "name"),
    "data.expressions.Constant": _LegacyType("constant_node", "value"),
    "data.expressions.Apply": _LegacyType("call_node", "function arguments text is_logical=logical"),
    "data.expressions.Among": _LegacyType("membership_node", "argument values text"),
    "data.expressions.Learned": _LegacyType("transform_node", "kind argument options keywords text"),
    "data.transforms._Scaling": _LegacyType("scaling", "center=centre scale=unit"),
    "data.transforms._Polynomials": _LegacyType(
        "polynomials", "constant=first centers=centres lag_coefficients=backs norms suffixes"
    ),
    "data.transforms._Spline": _LegacyType(
        "spline", "curve lower_bound=low upper_bound=high extrapolation=outside suffixes"
    ),
    "losses.squared.Squared": _LegacyType("squared_loss", ""),
    "losses.squared.TwoStage": _LegacyType("two_stage_loss", ""),
    "losses.squared.Ratio": _LegacyType("ratio_loss", ""),
    "losses.binomial.Logit": _LegacyType("logit_loss", ""),
    "losses.binomial.Probit": _LegacyType("probit_loss", "uses_expected_hessian=expected"),
    "losses.binomial.Cloglog": _LegacyType("cloglog_loss", "uses_expected_hessian=expected"),
    "losses.positive.Poisson": _LegacyType("poisson_loss", ""),
    "losses.positive.NegativeBinomial": _LegacyType("negative_binomial_loss", "uses_expected_hessian=expected"),
    "losses.positive.Gamma": _LegacyType("gamma_loss", "uses_expected_hessian=expected"),
    "losses.robust.Huber": _LegacyType("huber_loss", "k curvature"),
    "losses.robust.Pinball": _LegacyType("pinball_loss", "q density curvature"),
    "losses.traced.Traced": _LegacyType(
        "function_loss",
        (
            "kind is_equations=equations is_likelihood=likelihood refused_covariances=refused shapes names start basis "
            "columns"
        ),
    ),
    "losses.curve.Curve": _LegacyType(
        "curve_loss",
        (
            "model kind is_equations=equations is_likelihood=likelihood is_least_squares=least_squares "
            "estimates_dispersion=dispersed refused_covariances=refused shapes names start basis columns"
        ),
    ),
    "losses.distribution.Distribution": _LegacyType(
        "distribution_loss", "is_discrete=discrete parameter_order=order fixed names start basis"
    ),
}
_LEGACY_TYPES["results.bootstrapping.Replicates"] = _LEGACY_TYPES["results.replicates.Replicates"]


class _Reference(NamedTuple):
    """A function, or a method of `owner`."""

    name: str
    owner: Any = None


class _Record:
    """Stands in for an instance of an old class. It hashes by identity, so it can be the key of a dict."""

    __slots__ = ()
    legacy_type: _LegacyType

    @property
    def products(self) -> _Reference:
        return _Reference("correlations", self)

    @property
    def mean(self) -> _Reference:
        return _Reference("inverse_link", self)

    def read_fields(self) -> dict[str, Any]:
        """Return the fields under their keys of version 1."""
        attributes = parse_fields(self.legacy_type.fields)
        return {key: vars(self)[attribute] for key, attribute in attributes.items() if attribute in vars(self)}


class _TupleRecord(tuple[Any, ...], _Record):
    def __new__(cls, *values: Any) -> "_TupleRecord":
        return super().__new__(cls, values)

    def read_fields(self) -> dict[str, Any]:
        return dict(zip(parse_fields(self.legacy_type.fields), self, strict=False))


class _ResultRecord(_Record):
    """A test, simulation or table, which pickle creates empty and then fills. So it becomes the result in place."""

    __slots__ = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        result = _convert_record(self)
        vars(self).clear()
        vars(self).update(vars(result))
        self.__class__ = type(result)


class _LegacyEncoder(Encoder):
    def encode_object(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, _Reference):
            return super().encode_object(value)
        return (
            ("function", value.name) if value.owner is None else ("method", self.encode_object(value.owner), value.name)
        )

    def read_fields(self, value: Any) -> tuple[str, dict[str, Any]]:
        fields = value.read_fields()
        if hasattr(fields.get("covariate_variance"), "tocsr"):
            fields["covariate_variance"] = _build_covariate_variance(fields["covariate_variance"])
        return value.legacy_type.tag, fields


def _build_covariate_variance(covariance: Any) -> _Record:
    """Convert the sparse covariance that the earliest marginal effects held, which was independent of the fit's."""
    from scipy import sparse

    left = sparse.block_diag([covariance, 0 * covariance], format="csr")
    gram = get_legacy_global("results.noise.Gram")(1, True, left, sparse.eye_array(left.shape[0], format="csr"))
    record: _Record = get_legacy_global("results.noise.Noise")()
    vars(record).update(ways=[gram], alone=None, groups=None)
    return record


def _convert_record(record: _Record) -> Any:
    encoder = _LegacyEncoder()
    encoder.encode_object(record)
    return restore_result({"format_version": 1, "records": encoder.records})


def _convert_estimates(record_class: type[_Record], analysis: _Record, lines: Any, group: int | None) -> Any:
    """Convert an Estimate, Estimates or Fit, which pickle rebuilds by a call once its arguments are complete."""
    record = record_class()
    vars(record).update(_analysis=analysis, _lines=lines, _group=group)
    return _convert_record(record)


@cache
def get_legacy_global(path: str) -> Any:
    """Return what stands in for a class or function of version 0, given its path below `confint`.

    Raises:
        AttributeError: If no pickle of version 0 can name it.
    """
    if path == "results.deriving._exp":
        return _Reference("exp_ignoring_overflow")
    if path not in _LEGACY_TYPES:
        raise AttributeError(f"confint.{path} does not exist. Import from confint itself.")
    legacy_type = _LEGACY_TYPES[path]
    bases: tuple[type, ...] = (_TupleRecord if legacy_type.is_tuple else _Record,)
    if legacy_type.tag in ("test", "simulation", "table"):  # assigning `__class__` requires the same first base
        bases = (load_definition(RECORD_TYPES[legacy_type.tag].class_path).__base__, _ResultRecord)
    record_class = type(path.rpartition(".")[2], bases, {"legacy_type": legacy_type, "__module__": __name__})
    is_estimates = legacy_type.tag in ("estimate", "estimates", "fit")
    return partial(_convert_estimates, record_class) if is_estimates else record_class
