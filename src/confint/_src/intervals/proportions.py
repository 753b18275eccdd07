"""Confidence intervals for a proportion."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, betaincc, betainccinv, betaincinv, expit, ndtri

from confint._src.base.arrays import FloatArray
from confint._src.intervals import inequalities
from confint._src.intervals.base import IntervalMethod
from confint._src.intervals.wald import compute_t_critical_value

PROPORTION_METHOD_LABELS = {
    "wilson": "Wilson score",
    "wald": "Wald",
    "exact": "exact binomial (Clopper-Pearson)",
    "jeffreys": "Jeffreys",
    "chebyshev": "Chebyshev bound",
    "hoeffding": "Hoeffding bound",
}
APPROXIMATE_PROPORTION_METHODS = ("wilson", "wald", "jeffreys")
SMALL_EVENT_COUNT = 10
_TAIL_TOLERANCE = 1e-9  # relative
_MAX_LOG_ODDS = 700.0
_BISECTION_COUNT = 64
_MAX_BERNOULLI_SD = 0.5


@dataclass(frozen=True, eq=False)
class ProportionInterval(IntervalMethod):
    """The Wilson, Wald, Clopper-Pearson, Jeffreys, Chebyshev or Hoeffding interval for a proportion p.

    Attributes:
        n: The sample sizes, of shape (m,). With clusters or weights they are effective sizes: the numbers of
            independent rows that would give the same variance.
        method: A key of `PROPORTION_METHOD_LABELS`.
        covariance_description: The description of the standard errors, or None if they are binomial.
    """

    n: FloatArray
    method: str
    covariance_description: str | None = None

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the bounds of a proportion."""
        return 0.0, 1.0

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute the limits. A Wilson or beta interval reaches exactly 0 if p = 0, and exactly 1 if p = 1.

        The other intervals are p ± margin: t·std_error for Wald, or from `inequalities` with sd ≤ 1/2 and a range of 1.
        """
        p = self.estimate
        n = self.n
        tail = alpha / sides
        if self.method == "chebyshev":
            margin = inequalities.compute_chebyshev_margin(alpha, sides, n, _MAX_BERNOULLI_SD)
        elif self.method == "hoeffding":
            margin = inequalities.compute_hoeffding_margin(alpha, sides, n, 1.0)
        elif self.method == "wald":
            margin = compute_t_critical_value(tail, self.df) * self.std_error
        else:
            compute_limits = self._compute_wilson_limits if self.method == "wilson" else self._compute_beta_limits
            lower, upper = compute_limits(tail)
            return np.where(p == 0, 0 * n, lower), np.where(p == 1, 1 + 0 * n, upper)  # 0·n propagates NaN
        return p - margin, p + margin

    def _compute_wilson_limits(self, tail: FloatArray | float) -> tuple[FloatArray, FloatArray]:
        """Compute Wilson's (1927) limits for the critical value z.

        They are (p + z² / 2n ± z·sqrt(p(1 − p) / n + (z / 2n)²)) / (1 + z² / n), each of shape (m,).
        """
        p = self.estimate
        n = self.n
        z = compute_t_critical_value(tail, self.df)
        center = p + z * z / (2 * n)
        margin = z * np.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
        return (center - margin) / (1 + z * z / n), (center + margin) / (1 + z * z / n)

    def _compute_beta_limits(self, tail: FloatArray | float) -> tuple[FloatArray, FloatArray]:
        """Compute the Clopper-Pearson or Jeffreys limits, as quantiles of beta distributions.

        With x = np successes, and c = 0 for Clopper and Pearson (1934) or 1/2 for Jeffreys (Brown, Cai and DasGupta,
        2001), each limit has shape (m,):

            lower = the `tail` quantile of Beta(x + c, n − x + 1 − c)
            upper = the 1 − `tail` quantile of Beta(x + 1 − c, n − x + c)

        With finite df, n is first multiplied by (z / t)², the squared ratio of the normal and t critical values (Korn
        and Graubard, 1998).
        """
        n = self.n * np.where(
            np.isinf(self.df) | (tail == 0.5), 1.0, (ndtri(tail) / compute_t_critical_value(tail, self.df)) ** 2
        )
        successes = self.estimate * n
        failures = (1 - self.estimate) * n
        prior_count = 0.0 if self.method == "exact" else 0.5
        return (
            _compute_beta_quantile(successes + prior_count, failures + 1 - prior_count, tail, is_upper_tail=False),
            _compute_beta_quantile(successes + 1 - prior_count, failures + prior_count, tail, is_upper_tail=True),
        )

    @property
    def is_finite_sample_valid(self) -> bool:
        """Whether the method is exact or based on a concentration inequality."""
        return self.method not in APPROXIMATE_PROPORTION_METHODS

    @property
    def is_symmetric(self) -> bool:
        """Whether the method is the Wald interval."""
        return self.method == "wald"

    def describe_method(self) -> str:
        """Name the method and the source of any standard errors that are not binomial."""
        name = PROPORTION_METHOD_LABELS[self.method]
        if self.covariance_description is None:
            return name
        if self.method == "wald":
            return f"{name}, with {self.covariance_description}"
        return f"{name} at the effective sample size from {self.covariance_description}"


def _compute_beta_quantile(
    a: FloatArray, b: FloatArray, tail: FloatArray | float, *, is_upper_tail: bool
) -> FloatArray:
    """Compute the quantile of Beta(a, b) that has probability `tail` below it, or above it if `is_upper_tail`.

    SciPy's inverse is wrong for some shapes, such as a = 1000 with b = 1e9. So each quantile is verified with the
    distribution function, and a wrong one is computed again by bisection on the log odds.
    """
    compute_tail = betaincc if is_upper_tail else betainc
    quantiles: FloatArray = (betainccinv if is_upper_tail else betaincinv)(a, b, tail)
    is_wrong = (np.abs(compute_tail(a, b, quantiles) - tail) > _TAIL_TOLERANCE * tail) & (a > 0) & (b > 0)
    if is_wrong.any():
        target = np.broadcast_to(tail, a.shape)[is_wrong]
        log_odds = np.zeros(len(target))
        for step in _MAX_LOG_ODDS / 2.0 ** np.arange(1, _BISECTION_COUNT + 1):
            exceeds_target = compute_tail(a[is_wrong], b[is_wrong], expit(log_odds)) > target
            log_odds += np.where(exceeds_target == is_upper_tail, step, -step)
        quantiles[is_wrong] = expit(log_odds)
    return quantiles


def build_binomial_interval(proportion: FloatArray, n: FloatArray, method: str) -> ProportionInterval:
    """Build the interval method for proportions of `n` independent trials, with std_error = sqrt(p(1 − p) / n)."""
    return ProportionInterval(
        estimate=proportion,
        std_error=np.sqrt(proportion * (1 - proportion) / n),
        df=np.full(len(n), np.inf),
        n=n,
        method=method,
    )
