"""The function that a generic solver minimizes or finds a root of, and that a profile restricts.

Shapes use K for the number of groups, p for the number of coefficients and d for the number of vectors in a basis.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.errors import InvalidInputError


class ObjectiveEvaluation(NamedTuple):
    """The value and derivatives of an objective in each group. Only the first three fields are required.

    Attributes:
        value: Shape (K,); None for estimating equations.
        gradient: The gradient, or the values of the equations, of shape (K, p).
        hessian: The Hessian, or the Jacobian of the equations, of shape (K, p, p).
        information: A positive semidefinite approximation of the Hessian, such as the Gauss-Newton matrix. The default
            is the Hessian.
        gradient_covariance: The sum of the outer products of the units' scores, which converts a step to standard
            errors. The default is the information, as for a likelihood.
        value_magnitude: The sum of the magnitudes of the terms of `value`, which sets its rounding error. The default
            is |value|.
        total_weight: The summed weight of the units, of shape (K,). An objective that has a subsample must give it.
        has_rank_one_hessians: Whether each unit's loss is convex in one linear predictor, of shape (K,).
    """

    value: FloatArray | None
    gradient: FloatArray
    hessian: FloatArray
    information: FloatArray | None = None
    gradient_covariance: FloatArray | None = None
    value_magnitude: FloatArray | None = None
    total_weight: FloatArray | None = None
    has_rank_one_hessians: BoolArray | None = None

    def change_basis(self, bases: FloatArray) -> "ObjectiveEvaluation":
        """Express the derivatives along the columns of `bases` B, of shape (K, p, d): B'g and B'HB."""
        transposed = bases.swapaxes(1, 2)
        return self._replace(
            gradient=(self.gradient[:, None] @ bases)[:, 0],
            hessian=transposed @ self.hessian @ bases,
            information=None if self.information is None else transposed @ self.information @ bases,
            gradient_covariance=None
            if self.gradient_covariance is None
            else transposed @ self.gradient_covariance @ bases,
        )


class Objective(ABC):
    """A twice differentiable function of p coefficients in each of K groups, or a system of p estimating equations.

    It need not be a sum over rows. A subclass implements `evaluate`, and overrides another method only to save digits
    or passes over the data. Outside its domain, an objective returns values that are not finite.
    """

    @abstractmethod
    def evaluate(self, coefficients: FloatArray) -> ObjectiveEvaluation:
        """Evaluate the objective and its derivatives at `coefficients`, of shape (K, p)."""

    def evaluate_in_basis(self, coefficients: FloatArray, bases: FloatArray) -> ObjectiveEvaluation:
        """Evaluate with derivatives along the columns of `bases`, of shape (K, p, d).

        Differentiating along the basis directly keeps the digits that `change_basis` loses if the Hessian is
        ill-conditioned.
        """
        return self.evaluate(coefficients).change_basis(bases)

    def evaluate_after_step(
        self, coefficients: FloatArray, steps: FloatArray
    ) -> tuple[ObjectiveEvaluation, FloatArray | None]:
        """Evaluate at `coefficients`, and measure the `steps` that led there in the same pass.

        Returns:
            The evaluation, and each step's norm, of shape (K,), in units over which the curvature changes by a factor
            of about e. With None, the solver measures the steps by the Hessian at the starting value.
        """
        return self.evaluate(coefficients), None

    def select_subsample(self) -> Self | None:
        """Select the objective of a sixteenth of the data for a warm start, or None if that would save no time."""
        return None

    def format_coefficients(self, coefficients: FloatArray) -> str:
        """Format one group's coefficients, of shape (p,), for an error message."""
        return ", ".join(f"{value:.4g}" for value in coefficients)

    @property
    def is_convex(self) -> bool:
        """Whether the objective is known to be convex, so that every local minimum is global."""
        return False

    @property
    def is_quadratic(self) -> bool:
        """Whether the Hessian is known to be constant, so that one Newton step reaches the minimum."""
        return False


class PointEvaluation(NamedTuple):
    """The `ObjectiveEvaluation` of a single group, without the group axis and with every default applied.

    The `value` of estimating equations is 0.
    """

    value: float
    gradient: FloatArray
    hessian: FloatArray
    information: FloatArray
    gradient_covariance: FloatArray
    value_magnitude: float
    total_weight: float
    has_rank_one_hessians: bool

    @staticmethod
    def from_evaluation(evaluation: ObjectiveEvaluation) -> "PointEvaluation":
        """Convert an evaluation with K = 1."""
        value = 0.0 if evaluation.value is None else evaluation.value[0]
        information = evaluation.hessian if evaluation.information is None else evaluation.information
        covariance = information if evaluation.gradient_covariance is None else evaluation.gradient_covariance
        is_rank_one = evaluation.has_rank_one_hessians
        return PointEvaluation(
            value=value,
            gradient=evaluation.gradient[0],
            hessian=evaluation.hessian[0],
            information=information[0],
            gradient_covariance=covariance[0],
            value_magnitude=abs(value) if evaluation.value_magnitude is None else evaluation.value_magnitude[0],
            total_weight=1.0 if evaluation.total_weight is None else evaluation.total_weight[0],
            has_rank_one_hessians=is_rank_one is not None and bool(is_rank_one[0]),
        )

    @property
    def is_finite(self) -> bool:
        """Whether the value and all derivatives are finite."""
        return are_all_finite(
            (self.value, self.value_magnitude, self.gradient, self.hessian, self.information, self.gradient_covariance)
        )


def are_all_finite(values: Iterable[FloatArray | float]) -> bool:
    """Test whether every element of every value is finite."""
    return all(np.isfinite(value).all() for value in values)


def evaluate_point(objective: Objective, theta: FloatArray, basis: FloatArray) -> PointEvaluation:
    """Evaluate a single group's objective at `theta`, of shape (p,), along the columns of `basis`, of shape (p, p)."""
    return PointEvaluation.from_evaluation(objective.evaluate_in_basis(theta[None], basis[None]))


def evaluate_start(objective: Objective, start: FloatArray, basis: FloatArray) -> PointEvaluation:
    """Evaluate a single group's objective at its starting value, as `evaluate_point` does.

    Raises:
        InvalidInputError: If the value or the derivatives are not finite.
    """
    evaluation = objective.evaluate_in_basis(start[None], basis[None])
    point = PointEvaluation.from_evaluation(evaluation)
    if not point.is_finite:
        has_finite_value = evaluation.value is not None and np.isfinite(point.value)
        subject = "derivatives are" if has_finite_value else "value is"
        raise InvalidInputError(
            f"The function's {subject} not finite for some row at the start ({objective.format_coefficients(start)}). "
            "Choose start= where it is defined and differentiable for every row. "
            "jnp.where needs both of its branches to be finite."
        )
    return point
