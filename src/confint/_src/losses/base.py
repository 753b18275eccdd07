"""Base classes for losses: functions of one linear predictor, and functions of an arbitrary parameter vector."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.diagnostics import Diagnostic
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.losses.capabilities import Capability, CurvatureType
from confint._src.losses.derivatives import RowDerivatives
from confint._src.losses.links import IDENTITY_LINK, Link
from confint._src.losses.response import ResponseModel


class Loss:
    """The properties of a loss that the solvers and covariance estimators depend on.

    Code that interprets a fit uses `response_model` instead.

    Attributes:
        link: The link that the loss's derivatives are written for.
        is_least_squares: The loss is half the squared residual. It has a residual variance, and CR1 applies its
            additional factor.
        is_likelihood: The loss is a negative log-likelihood, so vcov="classical" applies.
        estimates_dispersion: Under vcov="classical", a dispersion is estimated from the Pearson residuals.
        scores_sum_to_zero: The scores sum to zero at the estimate.
        is_instrumented: The formula must have instruments.
    """

    link: Link = IDENTITY_LINK
    is_least_squares = False
    is_likelihood = False
    estimates_dispersion = False
    scores_sum_to_zero = True
    is_instrumented = False

    @property
    def response_model(self) -> ResponseModel:
        """What the minimum of this loss implies for the response."""
        return ResponseModel()

    @property
    def description_suffix(self) -> str:
        """A suffix for the description of the standard errors that names any other estimate they depend on."""
        return ""

    @property
    def capabilities(self) -> set[Capability]:
        """The properties that decide which covariance estimators apply."""
        return {Capability.LIKELIHOOD} if self.is_likelihood else set()

    def with_curvature(self, curvature_type: CurvatureType) -> "Loss":
        """Get the loss that has this type of curvature. It can differ from the minimised loss."""
        return self

    def apply_inverse_link(self, eta: FloatArray) -> FloatArray:
        """Compute the mean at `eta`. The stored format refers to an inverse link as this method of its loss."""
        return self.link.compute_mean(eta)

    def locate_normal_equations(self, rows: BlockSource) -> tuple[slice, int] | None:
        """Locate the normal equations in the weighted cross-products of the regressors and responses.

        Returns:
            The slice of the cross-product matrix that is the coefficient matrix, and the index of the right-hand
            side; or None if the cross-products do not determine the minimum.
        """
        return None


class LossInputs(NamedTuple):
    """The inputs of a linear-predictor loss for n rows. They never include the regressors.

    Attributes:
        outcomes: The response columns, of shape (column count, n).
        eta: The linear predictor, of shape (n,).
        nuisance: The parameters that are estimated separately from the coefficients, one per array row. Each has
            one value per observation, or a single value for all.
    """

    outcomes: FloatArray
    eta: FloatArray
    nuisance: FloatArray


class LinearPredictorLoss(Loss, ABC):
    """One row's loss as a function of η = xᵀθ + offset. Its score is gradient·x, and its Hessian is curvature·xxᵀ.

    Attributes:
        is_quadratic: The curvature does not depend on η, so one Newton step reaches the minimum.
        is_location_equivariant: The loss depends only on response − η, so the response is centred like the regressors.
        has_constant_variance: If the model is correct, the response has the same variance in every row.
    """

    is_quadratic = False
    is_location_equivariant = False
    has_constant_variance = True

    @property
    def capabilities(self) -> set[Capability]:
        """Those of any loss, with a symmetric Hessian and a leverage for each row."""
        return super().capabilities | {Capability.SYMMETRIC_HESSIAN, Capability.ROW_LEVERAGE}

    @abstractmethod
    def compute_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write each row's loss, gradient and nonnegative curvature to `out`, of shape (3, n)."""

    def compute_initial_eta(self, means: FloatArray) -> FloatArray:
        """Compute a near-optimal constant η for each group, from `means` of shape (group count, column count)."""
        return np.zeros(len(means))

    def get_recession_direction(self, outcomes: FloatArray) -> FloatArray | None:
        """Get each row's recession direction: +1 or −1 if its loss decreases indefinitely as η moves that way, else 0.

        Returns None if this loss has no such direction for any response.
        """
        return None

    def compute_variance(self, inputs: LossInputs) -> FloatArray:
        """Compute the response's variance under the model, up to a constant factor. It is always positive."""
        return np.ones_like(inputs.eta)

    def has_grouped_rows(self, outcome_count: int) -> bool:
        """Test whether a row with `outcome_count` response columns sums several observations, as with trials."""
        return False

    def compute_within_row_variation(self, inputs: LossInputs) -> FloatArray:
        """Compute, for grouped rows, the sum of squares of the observations' gradients about their row's mean."""
        raise NotImplementedError

    def compute_log_density(self, inputs: LossInputs) -> FloatArray:
        """Compute each row's log-likelihood, including the constant terms that `compute_derivatives` omits."""
        raise NotImplementedError


class NuisanceUpdate(NamedTuple):
    """The result of re-estimating the nuisance parameters.

    Attributes:
        nuisance: The new values, of shape (group count, nuisance parameter count).
        relative_change: The relative change in each group.
        eta_scale: The scale of η in each group.
    """

    nuisance: FloatArray
    relative_change: FloatArray
    eta_scale: FloatArray


class NuisanceLoss(LinearPredictorLoss):
    """A loss with a scale or dispersion, which is estimated alternately with the coefficients and then held fixed.

    Attributes:
        degenerate_failure: The failure of a group whose updated nuisance parameter is NaN.
    """

    degenerate_failure: ClassVar[Diagnostic]

    def get_alternative_start(self, nuisance: FloatArray) -> FloatArray | None:
        """Get alternative starting values if `nuisance` may be only a local maximum of the likelihood, else None."""
        return None

    @abstractmethod
    def update_nuisance(
        self, rows: BlockSource, get_inputs: Callable[[DesignBlock], LossInputs], nuisance: FloatArray | None
    ) -> NuisanceUpdate:
        """Update the nuisance parameters at the current coefficients.

        Args:
            rows: The design matrix.
            get_inputs: Evaluates the responses and the current linear predictor in one block.
            nuisance: The current values, or None in the first call, which precedes any solver iteration.
        """

    def detect_two_cycle(self, rows: BlockSource, units: Sequence[FloatArray]) -> BoolArray | bool:
        """Test whether each group's updates have period two. `units` holds the last three values of `eta_scale`."""
        return False


class ParametricLoss(Loss, ABC):
    """One row's loss, or its estimating equations, as an arbitrary function of θ and the row's values.

    In the methods, `theta` has shape (p,) and `values` has shape (variable count, n). Derivatives are taken along the
    columns of `basis`, of shape (p, p), which preserves their precision when parameters are strongly correlated.

    Attributes:
        is_equations: The scores are estimating equations, and not the gradient of a loss.
        may_be_nonsmooth: Some operation could make the loss or its score discontinuous.
        has_index_checks: Some rows could be rejected by `check_index_bounds`.
        names: The name of each entry of θ.
        start: The starting value of θ.
        basis: The basis for the first derivatives, before the curvature is known.
    """

    is_equations = False
    may_be_nonsmooth = False
    has_index_checks = False

    names: list[str]
    start: FloatArray
    basis: FloatArray

    @property
    def capabilities(self) -> set[Capability]:
        """Those of any loss, with a symmetric Hessian unless these are estimating equations."""
        return super().capabilities if self.is_equations else super().capabilities | {Capability.SYMMETRIC_HESSIAN}

    def adapt_block_size(self, row_count: int) -> "ParametricLoss":
        """Return the loss with a `block_size` that suits `row_count` rows."""
        return self

    def initialize_for_data(self, values: FloatArray, weight: float) -> "ParametricLoss":
        """Return the loss initialised for one data set, given a subsample of its `values` and its total `weight`."""
        return self

    @property
    @abstractmethod
    def block_size(self) -> int:
        """The maximum number of rows per evaluation."""

    def split_block(self, block: DesignBlock) -> list[slice]:
        """Split a block's rows into slices that are small enough for one evaluation."""
        return [
            slice(start, min(start + self.block_size, block.size)) for start in range(0, block.size, self.block_size)
        ]

    @abstractmethod
    def evaluate_derivatives(self, theta: FloatArray, basis: FloatArray, values: FloatArray) -> RowDerivatives:
        """Evaluate each row's loss and derivatives at `theta`."""

    def has_pole_between(
        self, first_theta: FloatArray, second_theta: FloatArray, reference_theta: FloatArray, row: FloatArray
    ) -> bool:
        """Test whether the loss of `row` has a pole between two nearby parameter vectors.

        It does if a quotient has opposite signs at the two, and is far larger at both than at `reference_theta`.
        """
        return False

    def check_index_bounds(self, values: FloatArray) -> None:
        """Raise an error if the loss cannot be evaluated for these rows."""

    def check_regularity(self, theta: FloatArray, basis: FloatArray, values: FloatArray) -> None:
        """Raise an error if a regularity condition that is specific to this loss fails at the estimate `theta`."""
