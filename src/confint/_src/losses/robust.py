"""Losses that are robust to outliers in the response: Huber's loss, and the pinball loss of a quantile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.ranks import OrderStatistics, compute_quantile_ranks
from confint._src.kernels.jit import jit_strict, to_unsigned
from confint._src.losses.base import LinearPredictorLoss, LossInputs, NuisanceLoss, NuisanceUpdate
from confint._src.losses.capabilities import Capability, CurvatureType
from confint._src.losses.response import ResponseModel, SolutionSummary

# A zero curvature is raised to this fraction of the usual value. A singular Hessian then becomes invertible, and the
# terms that depend on its null space can be identified by their very large variance.
MIN_RELATIVE_CURVATURE = 1e-10

NORMAL_MAD = 0.6745  # the median absolute value of a standard normal variable
SEARCH_CURVATURE_FACTOR = 1e-3  # gives clipped rows enough curvature for a Newton step to exist
REFERENCE_QUANTILE = 0.9  # of the absolute residuals
ZERO_SCALE_TOLERANCE = 1e-13  # relative to the reference quantile
CYCLE_TOLERANCE = 1e-6  # relative to the cycle's amplitude
MAX_CYCLE_AMPLITUDE = 0.02  # relative to the scale

_ZERO_SCALE = DiagnosticType(
    "zero_scale",
    Severity.NOT_ESTIMABLE,
    "half the rows or more are fitted exactly, so the residuals have no scale. Use quantreg() or ols()",
)


@jit_strict
def _compute_huber_derivatives(
    y: FloatArray,
    eta: FloatArray,
    thresholds: FloatArray,
    clipped_curvatures: FloatArray,
    is_searching: bool,
    out: FloatArray,
) -> None:
    """Write Huber's loss, gradient and curvature to `out`, of shape (3, n).

    `thresholds` and `clipped_curvatures` both have one value, or both have one value per row. If `is_searching`,
    a clipped row's curvature is instead proportional to threshold / |residual|.
    """
    is_per_row = len(thresholds) > 1
    for row in range(to_unsigned(len(eta))):
        residual = eta[row] - y[row]
        threshold = thresholds[row] if is_per_row else thresholds[0]
        gradient = min(max(residual, -threshold), threshold)
        if is_searching:
            clipped_curvature = SEARCH_CURVATURE_FACTOR * gradient / residual
        else:
            clipped_curvature = clipped_curvatures[row] if is_per_row else clipped_curvatures[0]
        out[0, row] = gradient * (residual - gradient / 2)
        out[1, row] = gradient
        out[2, row] = 1.0 if gradient == residual else clipped_curvature


class HuberResponse(ResponseModel):
    """A real response with location η and an estimated scale."""

    summary_labels: ClassVar[Mapping[str, str]] = {"sigma": "Residual scale"}

    def compute_residual_scale(self, solution: SolutionSummary) -> float:
        """Return the median absolute residual divided by 0.6745."""
        assert solution.nuisance is not None
        return float(solution.nuisance[0, 0])


@dataclass(frozen=True)
class HuberLoss(NuisanceLoss):
    """Half the squared residual within k scales, and linear beyond (Huber, 1964).

    The nuisance parameters are the scale, which is the median absolute residual divided by 0.6745, and 1/n.

    Attributes:
        k: The threshold, in units of the scale.
        curvature: The curvature of a clipped row: "search" for the solver's small positive value, "observed" for
            `MIN_RELATIVE_CURVATURE`, or "leverage" for 1/n.
    """

    k: float = 1.345
    curvature: str = "search"

    response_model = HuberResponse()
    is_location_equivariant = True
    degenerate_failure = _ZERO_SCALE()

    def compute_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write each row's loss, gradient and curvature to `out`."""
        if self.curvature == "leverage":
            clipped_curvatures = inputs.nuisance[1]
        else:
            clipped_curvatures = np.full(inputs.nuisance.shape[1], MIN_RELATIVE_CURVATURE)
        thresholds = self.k * inputs.nuisance[0]
        _compute_huber_derivatives(
            inputs.outcomes[0], inputs.eta, thresholds, clipped_curvatures.copy(), self.curvature == "search", out
        )

    def with_curvature(self, curvature_type: CurvatureType) -> "HuberLoss":
        """Select the curvature of clipped rows, whose true curvature is zero.

        Covariances that leave out rows or clusters use 1/n, so that some curvature always remains.
        """
        return replace(self, curvature="observed" if curvature_type is CurvatureType.OBSERVED else "leverage")

    def update_nuisance(
        self, rows: BlockSource, get_inputs: Callable[[DesignBlock], LossInputs], nuisance: FloatArray | None
    ) -> NuisanceUpdate:
        """Re-estimate each group's scale from the weighted median absolute residual. A zero scale becomes NaN."""
        row_counts = rows.compute_sample_sizes()
        is_weighted = rows.is_weighted

        def collect_block(block: DesignBlock) -> tuple[FloatArray, FloatArray, IntArray]:
            """Get a block's absolute residuals, weights and group indices. The last two are empty if not needed."""
            inputs = get_inputs(block)
            block_groups = block.group_indices if rows.group_count > 1 else block.segments[:0, 2]
            weight_count = block.size if is_weighted else 0
            return np.abs(inputs.outcomes[0] - inputs.eta), block.weights[:weight_count].copy(), block_groups

        absolute_residuals, weights, group_indices = map(
            np.concatenate, zip(*rows.map_blocks(collect_block), strict=True)
        )
        order_statistics = OrderStatistics.from_values(
            absolute_residuals,
            weights if is_weighted else None,
            group_indices if rows.group_count > 1 else None,
            row_counts,
            compute_quantile_ranks(row_counts[0], 0.5, REFERENCE_QUANTILE, 1.0),
        )
        scale = order_statistics.compute_quantile(0.5) / NORMAL_MAD
        if nuisance is None:  # at the starting value, many responses may tie with the origin
            scale = np.where(scale > 0, scale, order_statistics.compute_quantile(1.0))
        scale[scale <= ZERO_SCALE_TOLERANCE * order_statistics.compute_quantile(REFERENCE_QUANTILE)] = np.nan
        change = np.ones(rows.group_count) if nuisance is None else np.abs(scale / nuisance[:, 0] - 1)
        return NuisanceUpdate(
            nuisance=np.column_stack([scale, 1 / order_statistics.n]), relative_change=change, eta_scale=scale
        )

    def detect_two_cycle(self, rows: BlockSource, units: Sequence[FloatArray]) -> BoolArray | bool:
        """Test whether the scale alternates between two close values and is now at the larger, which is then kept.

        This can happen because a weighted median is discontinuous.
        """
        if not rows.has_weights:
            return False
        oldest_scale, previous_scale, current_scale = units
        amplitude = current_scale - previous_scale
        has_returned = np.abs(current_scale - oldest_scale) < CYCLE_TOLERANCE * amplitude
        return has_returned & (amplitude < MAX_CYCLE_AMPLITUDE * current_scale)


@dataclass(frozen=True, eq=False)
class QuantileResponse(ResponseModel):
    """A real response whose quantile at level `q` is η."""

    q: float = field(kw_only=True)

    def count_effective_rows(self, n: FloatArray) -> FloatArray:
        """Count the rows in the smaller tail, n·min(q, 1 − q)."""
        return n * min(self.q, 1 - self.q)


@dataclass(frozen=True)
class PinballLoss(LinearPredictorLoss):
    """The quantile loss q·r for a residual r = y − η above zero, and (1 − q)·|r| below (Koenker and Bassett, 1978).

    The loss itself has no curvature. After solving, the response columns are y, the gradient, and an estimate of each
    row's conditional density at the quantile, which is the curvature of the expected loss.

    Attributes:
        q: The quantile level.
        density: "Hendricks-Koenker", "Powell", or None for whichever gives the larger standard errors.
        curvature: "unit" for a curvature of 1; "density" for the estimated density; or "nominal" for that density
            with every gradient replaced by sqrt(q(1 − q)).
    """

    q: float
    density: str | None = None
    curvature: str = "unit"

    is_location_equivariant = True
    scores_sum_to_zero = False

    def compute_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write each row's loss, gradient and curvature to `out`, whose last two rows first serve as work space."""
        residual = np.subtract(inputs.outcomes[0], inputs.eta, out=out[1])
        np.subtract(self.q * residual, np.minimum(residual, 0.0, out=out[2]), out=out[0])
        out[1] = np.sqrt(self.q * (1 - self.q)) if self.curvature == "nominal" else inputs.outcomes[1]
        out[2] = 1.0 if self.curvature == "unit" else inputs.outcomes[2]

    @property
    def response_model(self) -> QuantileResponse:
        """The model of the quantile at level `q`."""
        return QuantileResponse(q=self.q)

    @property
    def description_suffix(self) -> str:
        """The density estimator, as a suffix for the description of the standard errors."""
        return f", on {self.density or 'the more cautious of the Hendricks-Koenker and Powell'} densities"

    @property
    def capabilities(self) -> set[Capability]:
        """Those of a linear-predictor loss, with the known variance q(1 − q) of each gradient."""
        return super().capabilities | {Capability.KNOWN_SCORE_VARIANCE}

    def with_curvature(self, curvature_type: CurvatureType) -> "PinballLoss":
        """Use the density as curvature. The nominal type also sets each squared score to its expectation, q(1 − q)."""
        return replace(self, curvature="nominal" if curvature_type is CurvatureType.NOMINAL else "density")
