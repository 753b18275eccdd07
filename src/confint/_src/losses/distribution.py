"""The negative log-likelihood of a SciPy distribution, differentiated by extrapolated finite differences."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    InvalidInputError,
    NotEstimableError,
    UnsupportedOptionError,
    format_list,
    format_unknown_name,
    format_value,
    validate_number,
)
from confint._src.base.warning_filters import ignore_warnings
from confint._src.losses.base import ParametricLoss
from confint._src.losses.derivatives import DenseDerivatives
from confint._src.losses.response import LikelihoodResponse

MAX_BLOCK_ROWS = 2**15

# The search for starting values.
START_SUBSAMPLE_SIZE = 2_000
GRID_SUBSAMPLE_SIZE = 200
MAX_FULL_GRID_PARAMETERS = 4
REDUCED_GRID_SHAPE_COUNT = 4  # the candidates per shape parameter, with more free parameters than that

# Finite differences. Errors are relative differences between the Hessians at two step sizes.
INITIAL_STEP = 0.02  # in units in which one row's curvature is about 1
STEP_REDUCTION_FACTOR = 5
MAX_STEP_ATTEMPTS = 12
TARGET_DIFFERENCE_ERROR = 3e-4
MAX_ROUNDING_ERROR = 0.05  # an error that rises from below this value is attributed to rounding

# Regularity checks.
MAX_DIFFERENCE_ERROR = 0.01  # a larger error at the estimate indicates a non-differentiable point or divergence
DIVERGENCE_RATIO = 1e4  # of a parameter's estimate to its starting value
SUPPORT_PERTURBATION = 1e-6


class _ExtrapolatedDerivatives(NamedTuple):
    """Finite-difference derivatives for n rows and p parameters.

    Attributes:
        losses: Shape (n,).
        scores: Shape (p, n).
        hessians: Shape (p, p, n).
        relative_error: The disagreement between the Hessians at the two step sizes, before extrapolation.
    """

    losses: FloatArray
    scores: FloatArray
    hessians: FloatArray
    relative_error: float


class ScipyDistributionLoss(ParametricLoss):
    """The negative log-likelihood of one variable under a SciPy distribution.

    Attributes:
        family: The SciPy distribution.
        is_discrete: Whether it is discrete.
        parameter_order: The names of all its parameters, in SciPy's order.
        fixed: The values of the parameters that are not estimated.
        names: The names of the free parameters.
        user_start: The starting values that the user passed.
        step: The initial finite-difference step, along a basis in which the summed Hessian is about the identity.
    """

    response_model = LikelihoodResponse()
    is_likelihood = True

    def __init__(self, family: Any, fixed: Any, start: Any) -> None:
        """Validate the `fixed` and `start` arguments of `mle` against the parameters of `family`."""
        self.family = family
        self.is_discrete = isinstance(family, stats.rv_discrete)
        shape_names = (family.shapes or "").replace(",", " ").split()
        self.parameter_order = [*shape_names, "loc"] if self.is_discrete else [*shape_names, "loc", "scale"]
        self.fixed = ({"loc": 0.0} if self.is_discrete else {}) | self._validate_parameters(
            "fixed", fixed, self.parameter_order
        )
        self.names = [name for name in self.parameter_order if name not in self.fixed]
        self.user_start = self._validate_parameters("start", start, self.names)
        self.step = 0.0
        if not self.names:
            raise InvalidInputError(f"fixed= contains every parameter of {family.name}. Omit those to estimate.")

    @property
    def block_size(self) -> int:
        """The maximum number of rows per evaluation."""
        return MAX_BLOCK_ROWS

    @staticmethod
    def _validate_parameters(argument_name: str, values: Any, allowed_names: list[str]) -> dict[str, float]:
        """Validate that `values` is None or maps some of `allowed_names` to numbers."""
        if not isinstance(values, Mapping | None):
            raise InvalidInputError(
                f"{argument_name}={format_value(values)} must be a dict of parameters, such as {{'loc': 0}}."
            )
        for name in values or {}:
            if name not in allowed_names:
                raise InvalidInputError(f"In {argument_name}=: {format_unknown_name('parameter', name, allowed_names)}")
        return {name: validate_number(name, value) for name, value in (values or {}).items()}

    def _build_arguments(self, theta: Any) -> dict[str, Any]:
        """Combine the fixed parameters and the free parameters `theta` into SciPy's keyword arguments."""
        return self.fixed | dict(zip(self.names, theta, strict=True))

    def _compute_losses(self, theta: FloatArray, values: FloatArray) -> FloatArray:
        """Compute the losses of n `values` at m parameter vectors, with shape (m, n). `theta` is (m, p) or (p,)."""
        value_indices: Any = slice(None)
        if self.is_discrete:  # counts repeat, so each distinct value is evaluated once
            values, value_indices = np.unique(values, return_inverse=True)
        parameter_vectors = np.atleast_2d(theta)
        value_range = (values.min(), values.max())
        losses = np.empty((len(parameter_vectors), len(values)))
        for parameters, out in zip(parameter_vectors, losses, strict=True):
            np.negative(self._compute_log_density(self._build_arguments(parameters), values, value_range), out=out)
        return losses[:, value_indices]

    def _compute_log_density(
        self, arguments: dict[str, Any], values: FloatArray, value_range: tuple[float, float]
    ) -> Any:
        """Compute the log density of `values`, whose minimum and maximum are `value_range`.

        SciPy's `logpdf` copies every parameter for every value, which takes up to 15 times as long as the density.
        Values inside the support therefore go directly to `_logpdf`, the method that defines each distribution.
        """
        family = self.family
        if self.is_discrete:
            return family.logpmf(values, **arguments)
        *shapes, loc, scale = (np.array([arguments[name]]) for name in self.parameter_order)
        lower, upper = family.support(*(shape[0] for shape in shapes))
        minimum, maximum = value_range
        is_in_support = scale > 0 and lower < (minimum - loc) / scale and (maximum - loc) / scale < upper
        if is_in_support and getattr(family.logpdf, "__func__", None) is stats.rv_continuous.logpdf:
            return family._logpdf((values - loc) / scale, *shapes) - np.log(scale)
        return family.logpdf(values, **arguments)

    def initialize_for_data(self, values: FloatArray, weight: float) -> "ScipyDistributionLoss":
        """Return a copy whose starting values, basis and step suit the data."""
        loss = copy.copy(self)
        sorted_values = np.sort(values[0])
        value_count = len(sorted_values)
        subsample = sorted_values[np.linspace(0, value_count - 1, min(value_count, START_SUBSAMPLE_SIZE)).astype(int)]
        with ignore_warnings(), np.errstate(all="ignore"):
            loss.start = self._find_start(subsample)
            scale = self._build_arguments(loss.start).get("scale", 1.0)
            named_start = zip(self.names, loss.start, strict=True)
            parameter_scales = np.array([scale if name == "loc" else abs(value) or 1.0 for name, value in named_start])
            self._check_support(loss.start, parameter_scales)
        loss.basis = np.diag(parameter_scales) / weight**0.5
        loss.step = INITIAL_STEP * weight**0.5
        return loss

    def _find_start(self, values: FloatArray) -> FloatArray:
        """Find starting values for the sorted `values`.

        They are SciPy's fit to the standardized values if its likelihood is finite, and otherwise the best point of
        a coarse grid.
        """
        if np.ptp(values) == 0:
            raise NotEstimableError(f"Every value is {values[0]:g}, so the distribution's scale cannot be estimated.")
        location = self.fixed.get("loc", float(np.median(values)))
        absolute_deviations = np.abs(values - location)
        scale = self.fixed.get("scale", float(np.median(absolute_deviations)) or float(absolute_deviations.mean()))
        grid = self._build_start_grid(values, location, scale)

        if not self.is_discrete and len(self.user_start) < len(self.names):
            fit_options = {
                f"f{name}": {"loc": 0.0, "scale": 1.0}.get(name, value) for name, value in self.fixed.items()
            }
            try:
                standardized_fit = self.family.fit((values - location) / scale, **fit_options)
                estimates = dict(zip(self.parameter_order, standardized_fit, strict=True))
                estimates["loc"] = location + scale * estimates["loc"]
                estimates["scale"] = scale * estimates["scale"]
                estimates |= self.user_start
                start = np.array([estimates[name] for name in self.names])
                if np.isfinite(self._compute_losses(start, values).sum()):
                    return start
            except (ValueError, RuntimeError, ArithmeticError):
                pass

        stride = len(values) // GRID_SUBSAMPLE_SIZE + 1
        grid_losses = self._compute_losses(grid, np.append(values[::stride], values[-1])).sum(axis=1)
        if not np.isfinite(grid_losses).any():
            message = (
                f"No parameters were found at which {self.family.name} can give values from {values[0]:g} to "
                f"{values[-1]:g}. Check the data against its support, and fixed= and start= against its parameters."
            )
            if self.is_discrete:
                message += " Its values must be whole, and a parameter that is a whole number must be in fixed=."
            raise InvalidInputError(message)
        return np.asarray(grid[np.where(np.isfinite(grid_losses), grid_losses, np.inf).argmin()])

    def _build_start_grid(self, values: FloatArray, location: float, scale: float) -> FloatArray:
        """Build candidate starting values of shape (point count, p), from the sorted data's location and scale."""
        shape_candidates = [0.5, 0.1, 0.9, 2.0, 10.0, -0.5]
        shape_candidates += [abs(float(values.mean() - location)), 1 / (1 + scale), 2 * float(np.ptp(values)) + 0.5]
        if len(self.names) > MAX_FULL_GRID_PARAMETERS:
            shape_candidates = shape_candidates[:REDUCED_GRID_SHAPE_COUNT]
        candidates = {
            "loc": [location, float(values[0]) - scale, float(values[-1]) + scale],
            "scale": [scale, 2 * float(np.abs(values - location).max())],
        }
        grid_axes = [
            [self.user_start[name]] if name in self.user_start else candidates.get(name, shape_candidates)
            for name in self.names
        ]
        return np.array(list(itertools.product(*grid_axes)))

    def _check_support(self, theta: FloatArray, parameter_scales: FloatArray) -> None:
        """Raise UnsupportedOptionError if a finite endpoint of the support depends on a free parameter at `theta`."""
        support = np.array(self.family.support(**self._build_arguments(theta)))
        perturbed_supports = [
            np.array(self.family.support(**self._build_arguments(parameters)))
            for parameters in theta + SUPPORT_PERTURBATION * np.diag(parameter_scales)
        ]
        support_parameters = [
            name
            for name, perturbed_support in zip(self.names, perturbed_supports, strict=True)
            if (np.isfinite(support) & (perturbed_support != support)).any()
        ]
        if support_parameters:
            example = ", as in fixed={'loc': 0}" if "loc" in support_parameters else ""
            raise UnsupportedOptionError(
                f"The support of {self.family.name} moves with {format_list(support_parameters)}, so the estimate is "
                f"not asymptotically normal. Set such a parameter to a known value with fixed={example}."
            )

    def _compute_central_differences(
        self, theta: FloatArray, basis: FloatArray, step: float, values: FloatArray, losses: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the scores (p, n) and Hessians (p, p, n) along the columns of `basis` by central differences.

        `losses` must be the losses of `values` at `theta`.
        """
        parameter_count = len(theta)
        steps = step * basis
        index_pairs = list(itertools.combinations(range(parameter_count), 2))
        displacements = np.array([*steps.T, *(steps[:, i] + steps[:, j] for i, j in index_pairs)])
        forward_losses = self._compute_losses(theta + displacements, values)
        backward_losses = self._compute_losses(theta - displacements, values)
        second_differences = forward_losses + backward_losses - 2 * losses
        hessians = np.empty((parameter_count, parameter_count, len(values)))
        hessians[range(parameter_count), range(parameter_count)] = second_differences[:parameter_count]
        for (i, j), pair_difference in zip(index_pairs, second_differences[parameter_count:], strict=True):
            hessians[i, j] = (pair_difference - second_differences[i] - second_differences[j]) / 2
            hessians[j, i] = hessians[i, j]
        scores = np.ascontiguousarray(forward_losses[:parameter_count] - backward_losses[:parameter_count]) / 2
        return scores / step, hessians / step**2

    def _extrapolate_derivatives(
        self, theta: FloatArray, basis: FloatArray, values: FloatArray
    ) -> _ExtrapolatedDerivatives:
        """Compute the derivatives by Richardson extrapolation, (4 D(step / 2) − D(step)) / 3.

        D is the central difference. The step is reduced until the two step sizes agree, which they may not at first
        near the boundary of a parameter's range.
        """
        [losses] = self._compute_losses(theta, values)
        step = self.step
        best: _ExtrapolatedDerivatives | None = None
        for _ in range(MAX_STEP_ATTEMPTS if np.isfinite(losses).all() else 1):
            coarse_scores, coarse_hessians = self._compute_central_differences(theta, basis, step, values, losses)
            fine_scores, fine_hessians = self._compute_central_differences(theta, basis, step / 2, values, losses)
            discrepancy = np.abs(coarse_hessians - fine_hessians).sum()
            magnitude = np.abs(fine_hessians).sum() + (fine_scores * fine_scores).sum()
            error = float(np.nan_to_num(discrepancy / magnitude, nan=np.inf))
            if best is not None and best.relative_error < min(error, MAX_ROUNDING_ERROR):
                break
            if best is None or error <= best.relative_error:
                best = _ExtrapolatedDerivatives(
                    losses=losses,
                    scores=(4 * fine_scores - coarse_scores) / 3,
                    hessians=(4 * fine_hessians - coarse_hessians) / 3,
                    relative_error=error,
                )
            if error < TARGET_DIFFERENCE_ERROR:
                break
            step /= STEP_REDUCTION_FACTOR
        assert best is not None
        return best

    def evaluate_derivatives(self, theta: FloatArray, basis: FloatArray, values: FloatArray) -> DenseDerivatives:
        """Evaluate each row's loss and derivatives at `theta`."""
        derivatives = self._extrapolate_derivatives(theta, basis, values[0])
        return DenseDerivatives(losses=derivatives.losses, gradients=derivatives.scores, hessians=derivatives.hessians)

    def check_regularity(self, theta: FloatArray, basis: FloatArray, values: FloatArray) -> None:
        """Check the regularity conditions of maximum likelihood at the estimate `theta`.

        Raises:
            UnsupportedOptionError: If the support depends on `theta`.
            NotEstimableError: If a parameter diverges, or the loss is not smooth.
        """
        self._check_support(theta, np.linalg.norm(basis, axis=1) * self.step)
        if self._extrapolate_derivatives(theta, basis, values[0]).relative_error > MAX_DIFFERENCE_ERROR:
            growth_ratios = np.abs(theta) / np.maximum(np.abs(self.start), 1.0)
            for name, growth_ratio in zip(self.names, growth_ratios, strict=True):
                if growth_ratio > DIVERGENCE_RATIO:
                    raise NotEstimableError(
                        f"The likelihood of {self.family.name} has no maximum: it increases as {format_value(name)} "
                        "tends to infinity. Fit the limiting distribution, or set that parameter with fixed=."
                    )
            raise NotEstimableError(
                f"The log density of {self.family.name} is not differentiable at the estimate (a corner, or the edge "
                "of the support), so it has no Hessian. Set the parameter that locates that point with fixed=."
            )
