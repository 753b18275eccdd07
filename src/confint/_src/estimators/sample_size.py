"""Sample size planning for a target interval width."""

import bisect
import math
from collections.abc import Callable

import numpy as np

from confint._src.base.errors import InvalidInputError, reject_options, validate_choice, validate_number
from confint._src.intervals.base import validate_level
from confint._src.intervals.means import FINITE_SAMPLE_METHODS, MeanInterval, PopulationAssumptions
from confint._src.intervals.proportions import PROPORTION_METHOD_LABELS, build_binomial_interval

MAX_SAMPLE_SIZE = 2**50
MARGIN_TOLERANCE = 1e-12  # relative; a half-width that equals the margin up to rounding is accepted


def sample_size(
    *,
    margin: float,
    sd: float | None = None,
    p: float | None = None,
    bounds: tuple[float, float] | None = None,
    level: float = 0.95,
    method: str | None = None,
) -> int:
    """Find the smallest n whose two-sided interval is at most 2 × `margin` wide.

    Args:
        margin: The target half-width.
        sd: For a mean, the expected sample standard deviation.
        p: For a proportion, the expected sample proportion. 0.5 requires the largest n.
        bounds: For a mean, the smallest and the largest possible value, if `method` requires them.
        level: The confidence level.
        method: A method of `mean` other than "skew" (the default is "t"), or of `proportion` (the default is
            "wilson").

    Returns:
        The number of rows.

    Raises:
        InvalidInputError: If none of `sd`, `bounds` and `p` is passed, an argument is out of range, or more than 2^50
            rows are required.
        UnsupportedOptionError: If `p` is combined with `sd` or `bounds`, or `method` does not use `bounds`.

    Examples:
        >>> import confint as ci
        >>> ci.sample_size(margin=0.03, p=0.5, method="wald")
        1068
    """
    margin = validate_number("margin", margin, positive=True)
    alpha = 1 - validate_level(level)
    if p is None and sd is None and bounds is None:
        raise InvalidInputError(
            "sample_size() needs sd= for a mean, or p= for a proportion (p=0.5 gives the largest n)."
        )
    if p is None:
        compute_half_width = _make_mean_half_width(sd, bounds, method, alpha)
    else:
        reject_options("with p=. Pass p= for a proportion, or sd= or bounds= for a mean.", sd=sd, bounds=bounds)
        if margin >= 1:
            raise InvalidInputError(
                f"margin={margin:g} must be under 1 for a proportion. For {margin:g} percentage points, "
                f"pass {margin / 100:g}."
            )
        compute_half_width = _make_proportion_half_width(p, method, alpha)

    def is_sufficient(row_count: int) -> bool:
        """Test whether the half-width at `row_count` rows is within the margin."""
        with np.errstate(all="ignore"):
            return compute_half_width(row_count) <= margin * (1 + MARGIN_TOLERANCE)

    if not is_sufficient(MAX_SAMPLE_SIZE):
        raise InvalidInputError(f"margin={margin:g} needs more than {MAX_SAMPLE_SIZE:.0e} rows. Check its units.")
    return bisect.bisect_left(range(MAX_SAMPLE_SIZE), True, lo=1, key=is_sufficient)


def _make_mean_half_width(
    sd: float | None, bounds: tuple[float, float] | None, method: str | None, alpha: float
) -> Callable[[int], float]:
    """Make the function from a row count to the half-width of a mean's interval.

    Without `sd`, the standard deviation is the largest that `bounds` allows: half of their range.
    """
    known_parameters = PopulationAssumptions.from_arguments(sd, bounds)
    method_name = validate_choice("method", method or "t", ("t", "z", *FINITE_SAMPLE_METHODS))
    if method_name in ("t", "z"):
        reject_options(
            f"with method={method_name!r}. It is for 'chebyshev', 'hoeffding' and 'bernstein'.", bounds=bounds
        )
    else:
        known_parameters.resolve_method(method_name)  # validates that the method has the arguments that it requires
    assumed_sd = np.array([known_parameters.sd or float(np.ptp(known_parameters.bounds or 0)) / 2])

    def compute_half_width(row_count: int) -> float:
        """Compute the half-width for a sample with zero mean and zero skewness."""
        sizes = np.array([float(row_count)])
        df = np.array([row_count - 1.0 if method_name == "t" else math.inf])
        std_error = assumed_sd / math.sqrt(row_count)
        interval = MeanInterval(
            0 * sizes, std_error, df, method_name, known_parameters, sizes, assumed_sd, 0 * sizes, None
        )
        return float(interval.compute_margin(alpha, 2)[0])

    return compute_half_width


def _make_proportion_half_width(p: float, method: str | None, alpha: float) -> Callable[[int], float]:
    """Make the function from a row count to the half-width of the interval for the proportion `p`."""
    proportion = validate_number("p", p)
    method_name = validate_choice("method", method or "wilson", PROPORTION_METHOD_LABELS)
    if not 0 <= proportion <= 1 or (method_name == "wald" and proportion in (0, 1)):
        raise InvalidInputError(
            f"p={proportion:g} cannot be used: it must be from 0 to 1, and for 'wald' strictly between."
        )

    def compute_half_width(row_count: int) -> float:
        """Compute half of the distance between the confidence limits."""
        lower, upper = build_binomial_interval(
            np.array([proportion]), np.array([float(row_count)]), method_name
        ).compute_limits(alpha, 2)
        return float(upper[0] - lower[0]) / 2

    return compute_half_width
