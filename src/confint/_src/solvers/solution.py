"""The solver output: the estimates, and the whitening matrix that is the bread of every covariance.

Shapes use K for the number of groups, p for the number of coefficients and m for the rows of a block.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import Diagnostic
from confint._src.base.lazy import cached_property
from confint._src.blocks.block_source import BlockSource, as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.kernels.products import (
    accumulate_gram,
    accumulate_weighted_sum,
    compute_linear_predictor,
    multiply_by_group_matrices,
)
from confint._src.kernels.threads import get_thread_buffer
from confint._src.losses.base import LinearPredictorLoss, Loss, LossInputs, ParametricLoss
from confint._src.losses.capabilities import CurvatureType
from confint._src.solvers.absorbed import FixedEffectsFit
from confint._src.solvers.preconditioning import Preconditioner, compute_newton_step

NO_NUISANCE = np.zeros((0, 1))
_ZERO_CURVATURE_VARIANCE_RATIO = 1e5  # variance growth above which a term counts as having no curvature
_MIN_LEVERAGE_TOLERANCE = 1e-12
_MAX_LEVERAGE_TOLERANCE = 1e-5


def compute_leverage_tolerance(relative_error: FloatArray) -> FloatArray:
    """Compute the distance from 1 within which a leverage counts as 1, from the solver's relative rounding error."""
    return np.minimum(_MIN_LEVERAGE_TOLERANCE + 64 * relative_error, _MAX_LEVERAGE_TOLERANCE)


def build_loss_inputs(block: DesignBlock, coefficients: FloatArray, nuisance: FloatArray | None) -> LossInputs:
    """Build the loss inputs of a block, with eta = x'coefficients + offset in a thread-local buffer."""
    eta = get_thread_buffer("eta", 1, block.size)[0]
    compute_linear_predictor(block.x, coefficients, block.segments, eta)
    if block.offset is not None:
        eta += block.offset
    return LossInputs(block.outcomes, eta, NO_NUISANCE if nuisance is None else block.expand_to_rows(nuisance).T)


def evaluate_row_loss_terms(loss: LinearPredictorLoss, inputs: LossInputs) -> FloatArray:
    """Evaluate each row's unweighted loss, gradient and curvature into a thread-local buffer of shape (3, m)."""
    terms = get_thread_buffer("terms", 3, len(inputs.eta))
    loss.compute_derivatives(inputs, terms)
    return terms


def compute_group_log_likelihood(
    rows: BlockSource, loss: LinearPredictorLoss, coefficients: FloatArray, nuisance: FloatArray | None
) -> FloatArray:
    """Compute each group's weighted log-likelihood, of shape (K,)."""

    def accumulate_block(block: DesignBlock, out: FloatArray) -> None:
        """Add the block's weighted log densities to `out`."""
        log_densities = loss.compute_log_density(build_loss_inputs(block, coefficients, nuisance))
        accumulate_weighted_sum(log_densities[None], block.weights, block.segments, out)

    return rows.reduce_blocks(accumulate_block, (1,))[0][:, 0]


class WeightedRowDerivatives(NamedTuple):
    """Weighted derivatives of the loss in eta, of shape (m,), with the inputs at which they were evaluated.

    A row's score is gradient * x and its Hessian is curvature * x x', both summed over the row's frequency count.
    """

    gradient: FloatArray
    curvature: FloatArray
    inputs: LossInputs


@dataclass(frozen=True, eq=False)
class ModelSolution:
    """Solver output for a batch of groups. The first axis of every array is the group.

    Covariances are computed in whitened coordinates, in which the summed Hessian H is the identity. With R =
    `whitening_matrix`, R H R' = I, the regressors are z = R x, and the linear combination c'theta is the vector c'
    `whitened_term_contrasts`.

    Attributes:
        loss: The loss that was minimized.
        attached_design_matrix: The design matrix; None after pickling.
        preconditioner: The centering, change of basis and rank decision.
        working_coefficients: The point at which the Hessian was evaluated, in the blocks' coordinates, of shape (K, p).
        whitening_matrix: The whitening matrices R, of shape (K, p, p).
        term_coefficients: The coefficients of the user's terms, of shape (K, p).
        n: The number of observations, excluding separated rows.
        total_weight: The sum of weight * count.
        loss_value: The loss at the estimate.
        leverage_tolerance: A leverage within this tolerance of 1 counts as 1.
        score_tolerance: A standard error of a unit contrast below this tolerance is rounding error.
        is_perfect_fit: Whether the fit is perfect, with no residual.
        failures: The failure of each group that has no estimate.
        warnings: Warnings about groups that do have an estimate.
        null_loss_value: The minimum loss with no regressor except the intercept, if the model has one.
        separation_limits: For terms without an estimate because of separation: +-inf, or NaN if the sign is also
            undetermined.
        nuisance: The estimated nuisance parameters of the loss.
        pearson_statistic: The weighted sum of squared Pearson residuals, where it is not 2 * `loss_value`.
        has_zero_curvature: Whether this covariance's Hessian has zero curvature for each term.
        breads: For estimating equations, the matrices that map them to whitened scores.
        classical_whitening_matrix: For a `ParametricLoss`, the matrices that whiten its information.
        has_rank_one_hessians: Whether a `ParametricLoss` is convex in a single linear predictor at every row.
        fixed_effects: The absorbed fixed effects.
        stages: The auxiliary regressions of two-stage least squares; see the two_stage module.
    """

    loss: Loss
    attached_design_matrix: BlockSource | None
    preconditioner: Preconditioner
    working_coefficients: FloatArray
    whitening_matrix: FloatArray
    term_coefficients: FloatArray
    n: FloatArray
    total_weight: FloatArray
    loss_value: FloatArray
    leverage_tolerance: FloatArray
    score_tolerance: FloatArray
    is_perfect_fit: BoolArray
    failures: dict[int, Diagnostic] = field(default_factory=dict)
    warnings: dict[int, Diagnostic] = field(default_factory=dict)
    null_loss_value: FloatArray | None = None
    separation_limits: FloatArray | None = None
    nuisance: FloatArray | None = None
    pearson_statistic: FloatArray | None = None
    has_zero_curvature: BoolArray | None = None
    breads: FloatArray | None = None
    classical_whitening_matrix: FloatArray | None = None
    has_rank_one_hessians: bool = False
    fixed_effects: FixedEffectsFit | None = None
    stages: tuple["ModelSolution", ...] = ()

    @property
    def design_matrix(self) -> BlockSource:
        """The design matrix, which must be attached."""
        assert self.attached_design_matrix is not None
        return self.attached_design_matrix

    @property
    def linear_predictor_loss(self) -> LinearPredictorLoss:
        """The loss, which must be a `LinearPredictorLoss`."""
        assert isinstance(self.loss, LinearPredictorLoss)
        return self.loss

    @property
    def parametric_loss(self) -> ParametricLoss:
        """The loss, which must be a `ParametricLoss`."""
        assert isinstance(self.loss, ParametricLoss)
        return self.loss

    @property
    def coefficient_count(self) -> int:
        """The number of coefficients p, including aliased columns."""
        return int(self.term_coefficients.shape[1])

    @cached_property
    def whitened_term_contrasts(self) -> FloatArray:
        """An array of shape (K, p, p) whose row j is coefficient j's contrast in whitened coordinates."""
        return self.preconditioner.compute_term_contrasts(self.whitening_matrix)

    @cached_property
    def rank(self) -> FloatArray:
        """The number of unaliased columns."""
        return np.asarray(self.preconditioner.is_unaliased.sum(axis=1), np.float64)

    @property
    def parameter_count(self) -> FloatArray:
        """The rank, including that of any absorbed factors."""
        return self.rank if self.fixed_effects is None else self.rank + self.fixed_effects.rank

    @property
    def df_residual(self) -> FloatArray:
        """The residual degrees of freedom."""
        return self.n - self.parameter_count

    @property
    def dispersion(self) -> FloatArray:
        """The multiplier of the inverse information for vcov="classical". Weights are relative to their mean."""
        if not self.loss.estimates_dispersion:
            return self.total_weight / self.n
        return (2 * self.loss_value if self.pearson_statistic is None else self.pearson_statistic) / self.df_residual

    @property
    def residual_variance(self) -> FloatArray:
        """The dispersion for a row of average weight."""
        return self.dispersion * self.n / self.total_weight

    @property
    def dispersion_df(self) -> FloatArray:
        """The degrees of freedom of `dispersion`, which are infinite if it is known."""
        return self.df_residual if self.loss.estimates_dispersion else np.full(len(self.n), np.inf)

    @property
    def is_unweighted_mean(self) -> bool:
        """Whether this is least squares on a constant, without weights."""
        rows = self.design_matrix
        return self.loss.is_least_squares and rows.design.formula.terms == ((),) and not rows.has_weights

    def compute_regressor_correction(self, uncounted_rank: FloatArray | float) -> FloatArray | float:
        """Compute (n − 1) / (n − k) for least squares, with k the parameter count less `uncounted_rank`; else 1."""
        return (self.n - 1) / (self.df_residual + uncounted_rank) if self.loss.is_least_squares else 1.0

    def detach_data(self) -> "ModelSolution":
        """Return a copy without the data."""
        return replace(self, attached_design_matrix=None)

    def build_loss_inputs(self, block: DesignBlock) -> LossInputs:
        """Build the loss inputs of a block at the solution."""
        return build_loss_inputs(block, self.working_coefficients, self.nuisance)

    def compute_row_derivatives(self, block: DesignBlock) -> WeightedRowDerivatives:
        """Compute each row's weighted gradient and curvature in eta."""
        inputs = self.build_loss_inputs(block)
        terms = evaluate_row_loss_terms(self.linear_predictor_loss, inputs)
        if self.design_matrix.is_weighted:
            terms[1:] *= block.weights
        return WeightedRowDerivatives(gradient=terms[1], curvature=terms[2], inputs=inputs)

    def compute_residuals(self) -> FloatArray:
        """Compute the outcome minus its fitted mean for each row of the table, with 0 for unused rows."""
        return as_random_access(self.design_matrix).collect_column(
            lambda block: block.outcomes[0] - self.loss.apply_inverse_link(self.build_loss_inputs(block).eta)
        )

    def whiten_regressors(self, block: DesignBlock) -> FloatArray:
        """Compute z = R x into a thread-local buffer of shape (p, m)."""
        whitened = get_thread_buffer("whitened", *block.x.shape)
        multiply_by_group_matrices(self.whitening_matrix, block.x, block.segments, whitened)
        return whitened

    def has_curvature(self, curvature_type: CurvatureType) -> bool:
        """Return whether the loss already has this type of curvature, so that `with_curvature` reads no rows."""
        return self.loss.with_curvature(curvature_type) is self.loss

    def with_curvature(self, curvature_type: CurvatureType) -> "ModelSolution":
        """Return the same estimates, whitened for the Hessian with this type of curvature."""
        if curvature_type is CurvatureType.EXPECTED and self.classical_whitening_matrix is not None:
            return replace(self, whitening_matrix=self.classical_whitening_matrix)
        loss = self.loss.with_curvature(curvature_type)
        if loss is self.loss:
            return self
        view = replace(self, loss=loss)

        def accumulate_block(block: DesignBlock, hessians: FloatArray, pearson: FloatArray) -> None:
            """Add the block's whitened Hessian and squared Pearson residuals."""
            gradient, curvature, _ = view.compute_row_derivatives(block)
            accumulate_gram(view.whiten_regressors(block), curvature, block.segments, hessians)
            if loss.estimates_dispersion:
                accumulate_weighted_sum((gradient / curvature)[None], gradient, block.segments, pearson)

        hessians, pearson = self.design_matrix.reduce_blocks(
            accumulate_block, (self.coefficient_count, self.coefficient_count), (1,)
        )
        is_unaliased = self.preconditioner.is_unaliased & self.whitening_matrix.any(axis=2)
        whitening = compute_newton_step(hessians, np.zeros(is_unaliased.shape), is_unaliased).whitening_matrix
        view = replace(view, whitening_matrix=whitening @ self.whitening_matrix, pearson_statistic=pearson[:, 0])
        # A term has zero curvature if its variance grew far more than the mean curvature accounts for.
        old_variances = (self.whitened_term_contrasts**2).sum(axis=2)
        new_variances = (view.whitened_term_contrasts**2).sum(axis=2)
        mean_curvature = np.einsum("kii->k", hessians) / np.maximum(self.rank, 1)
        has_zero_curvature = new_variances * mean_curvature[:, None] > _ZERO_CURVATURE_VARIANCE_RATIO * old_variances
        return replace(
            view,
            has_zero_curvature=has_zero_curvature | (self.has_zero_curvature is not None and self.has_zero_curvature),
        )

    def select_group(self, group: int, positions: IntArray | None = None) -> "ModelSolution":
        """Select one group's solution, with all its rows or with the table rows at `positions`."""
        changes: dict[str, Any] = {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}
        changes = {name: value[group : group + 1] for name, value in changes.items() if isinstance(value, np.ndarray)}
        changes |= {"fixed_effects": self.fixed_effects and self.fixed_effects.select_group(group), "stages": ()}
        rows = self.attached_design_matrix
        if rows is not None:
            rows = (
                rows.select_group(group)
                if positions is None
                else as_random_access(rows).select_source_rows(positions, group)
            )
        return replace(
            self,
            attached_design_matrix=rows,
            preconditioner=self.preconditioner.select_groups(group),
            failures={},
            warnings={},
            **changes,
        )
