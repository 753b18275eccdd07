"""Stateful formula transforms, which are fitted to the estimation rows: centering, scaling, polynomials and splines.

Each fitting function has the name that formulas use for it. It takes the values x with their frequency weights, as a
`WeightedSample`, followed by the formula's options, and returns a `Transform`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    InvalidInputError,
    NotEstimableError,
    format_value,
)
from confint._src.formula.weighted_sample import WeightedSample

MAX_BASIS_SIZE = 500
_PRECHECK_ROW_COUNT = 1000  # distinct values are first counted in this many rows, to avoid sorting all


class Transform(Protocol):
    """A fitted transform of one variable into k columns."""

    @property
    def suffixes(self) -> Sequence[str]:
        """The suffix that each output column adds to the term's name."""

    def __call__(self, x: FloatArray) -> FloatArray:
        """Transform x, of shape (n,). The result has shape (k, n), or (n,) for a scaling."""

    def compute_derivative(self, x: FloatArray) -> FloatArray:
        """Compute the derivative of each output column with respect to x."""


def _build_numbered_suffixes(first: int, count: int) -> list[str]:
    """Build `count` column suffixes, numbered from `first`."""
    return [f"[{number}]" for number in range(first, first + count)]


def _validate_integer(name: str, value: object, minimum: int) -> int:
    """Check that the option `name` is an integer from `minimum` to `MAX_BASIS_SIZE`, and return it."""
    if not isinstance(value, int) or not minimum <= value <= MAX_BASIS_SIZE:
        raise InvalidInputError(f"{name}={format_value(value)} must be an integer from {minimum} to {MAX_BASIS_SIZE}.")
    return value


def _require_unique_values(x: FloatArray, min_count: int) -> FloatArray:
    """Return the sorted unique values of x, of which there must be at least `min_count`."""
    values = np.unique(x)
    _check_distinct_count(len(values), min_count)
    return values


def _check_distinct_count(count: int, min_count: int) -> None:
    """Check that the number of distinct values is at least `min_count`."""
    if count < min_count:
        raise NotEstimableError(
            f"it requires {min_count} distinct values, and the data has {count}. Lower the degree or df."
        )


@dataclass(frozen=True)
class _ScalingTransform:
    """The affine transform (x − centre) / unit."""

    center: float
    scale: float
    suffixes = ("",)

    def __call__(self, x: FloatArray) -> FloatArray:
        """Center and scale x."""
        return (x - self.center) / self.scale

    def compute_derivative(self, x: FloatArray) -> FloatArray:
        """Return the constant derivative 1 / unit, in the shape of x."""
        return np.full(x.shape, 1 / self.scale)


def scale(sample: WeightedSample, center: bool = True, scale: bool = True, ddof: int = 1) -> Transform:
    """Fit the transform (x − m) / s.

    With w the counts, m = sum(w x) / sum(w) if `center`, and else 0.
    If scaling, s = sqrt(sum(w (x − m)^2) / (sum(w) − ddof)), and else 1.
    """
    if not isinstance(center, bool) or not isinstance(scale, bool):
        raise InvalidInputError(
            f"center={format_value(center)} and scale={format_value(scale)} must each be True or False. For a given "
            "center a and scale b, write I((x - a) / b)."
        )
    m = sample.compute_mean() if center else 0.0
    s = sample.compute_root_mean_square(m, _validate_integer("ddof", ddof, 0)) if scale else 1
    if not 0 < s < np.inf:
        raise NotEstimableError(
            f"every value is {sample.find_first_value():g}, so the standard deviation is zero. Remove the term."
        )
    return _ScalingTransform(center=m, scale=s)


def center(sample: WeightedSample) -> Transform:
    """Fit the transform that subtracts the mean."""
    return scale(sample, scale=False)


def standardize(sample: WeightedSample, center: bool = True, rescale: bool = True, ddof: int = 0) -> Transform:
    """Fit the same transform as scale(), with patsy's option names and its default of `ddof=0`."""
    return scale(sample, center, rescale, ddof)


@dataclass(frozen=True)
class _PolynomialTransform:
    """The polynomials p[1], ..., p[degree] of a three-term recurrence, with p[−1] = 0 and p[0] = first.

    p[k + 1] = ((x − centres[k])·p[k] − backs[k]·p[k − 1]) / norms[k]
    """

    constant: float
    centers: list[float]
    lag_coefficients: list[float]
    norms: list[float]
    suffixes: list[str]

    def __call__(self, x: FloatArray) -> FloatArray:
        """Evaluate the polynomials, giving shape (degree, n)."""
        p = [np.zeros(len(x)), np.full(len(x), self.constant)]
        for shift, lag_coefficient, norm in zip(self.centers, self.lag_coefficients, self.norms, strict=True):
            p.append(((x - shift) * p[-1] - lag_coefficient * p[-2]) / norm)
        return np.array(p[2:])

    def compute_derivative(self, x: FloatArray) -> FloatArray:
        """Evaluate the derivatives by differentiating the recurrence, giving shape (degree, n)."""
        derivatives = [np.zeros(len(x))] * 2
        values = [self.constant, *self(x)]
        for value, shift, lag_coefficient, norm in zip(
            values, self.centers, self.lag_coefficients, self.norms, strict=False
        ):
            derivatives.append((value + (x - shift) * derivatives[-1] - lag_coefficient * derivatives[-2]) / norm)
        return np.array(derivatives[2:])


def poly(sample: WeightedSample, degree: int = 1, raw: bool = False) -> Transform:
    """Fit polynomials that are orthonormal under the weights `counts`, or return the powers of x if `raw`."""
    degree = _validate_integer("degree", degree, 1)
    if raw:
        return _PolynomialTransform(
            constant=1.0,
            centers=[0.0] * degree,
            lag_coefficients=[0.0] * degree,
            norms=[1.0] * degree,
            suffixes=_build_numbered_suffixes(0, degree),
        )
    _check_distinct_count(sample.count_distinct_values(degree + 1), degree + 1)
    recurrence = sample.fit_orthonormal_polynomials(degree)
    return _PolynomialTransform(
        constant=recurrence.constant,
        centers=recurrence.centers,
        lag_coefficients=[0.0, *recurrence.norms[:-1]],
        norms=recurrence.norms,
        suffixes=_build_numbered_suffixes(1, degree),
    )


@dataclass(frozen=True)
class _SplineTransform:
    """A spline basis.

    Attributes:
        curve: A SciPy piecewise polynomial with one output per basis function.
        lower_bound: The lower boundary knot.
        upper_bound: The upper boundary knot.
        extrapolation: The extrapolation mode: "raise", "clip", "extend" or "linear".
        suffixes: The suffix of each column's name.
    """

    curve: Any
    lower_bound: float
    upper_bound: float
    extrapolation: str
    suffixes: list[str]

    def __call__(self, x: FloatArray) -> FloatArray:
        """Evaluate the k basis functions, giving shape (k, n)."""
        clipped = np.clip(x, self.lower_bound, self.upper_bound)
        values: FloatArray = self.curve(x if self.extrapolation == "extend" else clipped).T
        if self.extrapolation == "linear":
            return values + self.curve(clipped, 1).T * (x - clipped)  # type: ignore[no-any-return]
        if self.extrapolation == "raise" and (clipped != x).any():
            raise InvalidInputError(
                f"{x[clipped != x][0]:g} is outside the range of bs(), {self.lower_bound:g} to {self.upper_bound:g}. "
                "Set lower_bound= and upper_bound=, or extrapolation='extend' or 'clip', or use ns(), which "
                "extrapolates linearly."
            )
        return values

    def compute_derivative(self, x: FloatArray) -> FloatArray:
        """Evaluate the derivatives of the k basis functions, giving shape (k, n)."""
        clipped = np.clip(x, self.lower_bound, self.upper_bound)
        derivatives: FloatArray = self.curve(x if self.extrapolation == "extend" else clipped, 1).T
        return derivatives * (clipped == x) if self.extrapolation == "clip" else derivatives


def _compute_quantile_knots(x: FloatArray, counts: FloatArray, knot_count: int) -> FloatArray:
    """Compute `knot_count` evenly spaced interior quantiles of x, with each value repeated by its count."""
    order = np.argsort(x)
    cumulative_counts = np.cumsum(counts[order])
    ranks = np.linspace(0, counts.sum() - 1, knot_count + 2)[1:-1]
    lower = x[order[np.searchsorted(cumulative_counts, np.floor(ranks), "right")]]
    upper = x[order[np.searchsorted(cumulative_counts, np.ceil(ranks), "right")]]
    return lower + (ranks % 1) * (upper - lower)  # type: ignore[no-any-return]


def _select_knots(
    x: FloatArray, counts: FloatArray, interior_count: int | None, knots: Any, lower_bound: Any, upper_bound: Any
) -> FloatArray:
    """Return the two boundary knots and, between them, the given `knots` or else `interior_count` quantiles."""
    lower_bound = float(x.min() if lower_bound is None else lower_bound)
    upper_bound = float(x.max() if upper_bound is None else upper_bound)
    if interior_count is not None and knots is not None:
        raise InvalidInputError("pass df= or knots=, not both.")
    is_in_range = (lower_bound <= x) & (x <= upper_bound)
    is_prefix_sufficient = np.ptp(x[:_PRECHECK_ROW_COUNT]) and is_in_range.all()
    _require_unique_values(x[is_in_range][:_PRECHECK_ROW_COUNT] if is_prefix_sufficient else x[is_in_range], 2)
    if knots is None:
        interior_knots = _compute_quantile_knots(x[is_in_range], counts[is_in_range], interior_count or 0)
    else:
        interior_knots = np.sort(np.array(knots, float, ndmin=1))
    if ((interior_knots < lower_bound) | (interior_knots > upper_bound)).any():
        raise InvalidInputError(
            f"knots={format_value(knots)} must lie between the boundary knots, {lower_bound:g} and {upper_bound:g}."
        )
    return np.concatenate([[lower_bound], interior_knots, [upper_bound]])


def bs(
    sample: WeightedSample,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "raise",
) -> Transform:
    """Fit a B-spline basis with the given interior `knots`, or with `df` columns and knots at quantiles of x."""
    from scipy.interpolate import BSpline

    x, counts = sample.collect_values()
    if extrapolation not in ("raise", "clip", "extend"):
        raise InvalidInputError(f"extrapolation={format_value(extrapolation)} must be 'raise', 'clip' or 'extend'.")
    min_df = _validate_integer("degree", degree, 0) + bool(include_intercept)
    interior_count = None if df is None else _validate_integer("df", df, min_df) - min_df
    all_knots = _select_knots(x, counts, interior_count, knots, lower_bound, upper_bound)
    first_column = int(not include_intercept)
    basis_size = len(all_knots) + degree - 1
    return _SplineTransform(
        curve=BSpline(np.pad(all_knots, degree, "edge"), np.eye(basis_size)[:, first_column:], degree),
        lower_bound=all_knots[0],
        upper_bound=all_knots[-1],
        extrapolation=extrapolation,
        suffixes=_build_numbered_suffixes(first_column, basis_size - first_column),
    )


def _build_natural_spline(knots: FloatArray, knot_values: FloatArray) -> _SplineTransform:
    """Build the k natural cubic splines that interpolate `knot_values`, of shape (len(knots), k)."""
    from scipy.interpolate import CubicSpline

    if (np.diff(knots) == 0).any():
        raise NotEstimableError("two knots coincide, because of tied values. Lower df=, or pass distinct knots=.")
    return _SplineTransform(
        curve=CubicSpline(knots, knot_values, bc_type="natural"),
        lower_bound=knots[0],
        upper_bound=knots[-1],
        extrapolation="linear",
        suffixes=_build_numbered_suffixes(1, knot_values.shape[1]),
    )


def ns(
    sample: WeightedSample,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Transform:
    """Fit a natural cubic spline basis without an intercept. Column j is 1 at knot j and 0 at the other knots."""
    x, counts = sample.collect_values()
    interior_count = None if df is None else _validate_integer("df", df, 1) - 1
    all_knots = _select_knots(x, counts, interior_count, knots, lower_bound, upper_bound)
    return _build_natural_spline(all_knots, np.eye(len(all_knots))[:, 1:])


def cr(
    sample: WeightedSample,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: str | None = None,
) -> Transform:
    """Fit a cubic regression spline basis (Wood, 2006), with default knots at quantiles of the unique values of x.

    With `constraints="center"`, the basis is restricted to the splines whose weighted mean over x is zero.
    """
    x, counts = sample.collect_values()
    if constraints not in (None, "center") or (df is None and knots is None):
        raise InvalidInputError(
            f"it requires df= or knots=, and constraints= must be None or 'center'; got df={df}, "
            f"knots={format_value(knots)} and constraints={format_value(constraints)}."
        )
    min_df = 1 if constraints else 2
    unique_values = _require_unique_values(x, 2)
    interior_count = None if df is None else _validate_integer("df", df, min_df) - min_df
    unit_counts = np.ones(len(unique_values))
    all_knots = _select_knots(unique_values, unit_counts, interior_count, knots, lower_bound, upper_bound)
    unconstrained = _build_natural_spline(all_knots, np.eye(len(all_knots)))
    if constraints is None:
        return unconstrained
    column_means = np.average(unconstrained(x), axis=1, weights=counts)
    null_space = np.linalg.qr(column_means[:, None], mode="complete")[0][:, 1:]
    return _build_natural_spline(all_knots, null_space)


SCALING_TRANSFORMS: dict[str, Callable[..., Transform]] = {"scale": scale, "center": center, "standardize": standardize}
BASIS_TRANSFORMS: dict[str, Callable[..., Transform]] = {"poly": poly, "bs": bs, "ns": ns, "cr": cr}
KNOT_BASED_TRANSFORMS = ("bs", "ns", "cr")  # these need all values in memory; the other transforms are fitted from sums
