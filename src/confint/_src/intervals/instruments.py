"""Confidence intervals that remain valid under weak instruments, based on the test of Anderson and Rubin (1949)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, chdtri, fdtrc, fdtri

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.lazy import cached_property
from confint._src.intervals.base import IntervalMethod, IntervalOptions
from confint._src.intervals.wald import compute_t_critical_value

# Thresholds of the first-stage F statistic.
WEAK_FIRST_STAGE_F = 10
STRONG_FIRST_STAGE_F = 100

# The axis that indexes the tests in each field of `AndersonRubinTest`. As many axes follow it as precede it.
_TEST_AXES = {
    "effects": 1,
    "covariances": 2,
    "instrument_count": 0,
    "df": 0,
    "shrinkage": 0,
    "first_stage_f": 0,
    "estimate_indices": 0,
}
_ANGLES = np.linspace(-np.pi / 2, np.pi / 2, 257)
_REFINEMENT_COUNT = 5
_MAX_VECTORIZED_ELEMENTS = 10_000
_MIN_RELATIVE_EIGENVALUE = 1e-13
_MIN_CORRELATION = 1e-9
_PERFECT_CORRELATION = 1 - 1e-12


@dataclass(frozen=True, eq=False)
class AndersonRubinTest:
    """For endogenous coefficients, the F test that the instruments explain none of the residuals at a null value.

    The null value is estimate + tan(angle)·std_error. The instruments' effects are then linear in the sine and cosine
    of the angle, and their covariance is quadratic. Of several candidate covariances, the most conservative is used.
    Any other endogenous coefficients are re-estimated at each null value, which uses one instrument for each.

    Attributes:
        effects: The instruments' effects on the residuals and on the regressor, of shape (2, tests, instruments).
        covariances: The covariance of the first effects, the cross-covariance, and the covariance of the second, of
            shape (3, candidates, tests, instruments, instruments).
        instrument_count: The number of instruments, of shape (tests,).
        df: The denominator degrees of freedom, of shape (tests,).
        shrinkage: The small-sample factor of the statistic, of shape (tests,).
        first_stage_f: The first-stage F statistic, conditional on the other endogenous regressors, of shape (tests,).
        estimate_indices: The index of each tested coefficient in the fitted model, of shape (tests,).
    """

    effects: FloatArray
    covariances: FloatArray
    instrument_count: FloatArray
    df: FloatArray
    shrinkage: FloatArray
    first_stage_f: FloatArray
    estimate_indices: IntArray

    @staticmethod
    def concatenate_tests(tests: list["AndersonRubinTest"]) -> "AndersonRubinTest":
        """Concatenate several sets of tests."""
        return AndersonRubinTest(
            **{name: np.concatenate([vars(test)[name] for test in tests], axis) for name, axis in _TEST_AXES.items()}
        )

    def replace_tests(self, is_replaced: BoolArray, replacement: "AndersonRubinTest") -> "AndersonRubinTest":
        """Copy these tests, with those flagged in `is_replaced` taken from `replacement`."""
        merged_fields = {}
        for name, axis in _TEST_AXES.items():
            mask = is_replaced.reshape(-1, *[1] * axis)
            merged_fields[name] = np.where(mask, vars(replacement)[name], vars(self)[name])
        return AndersonRubinTest(**merged_fields)

    def _compute_root_statistics(self, tests: IntArray, angles: FloatArray) -> FloatArray:
        """Compute the square root of each test's F statistic at its angle, in which the root is nearly linear.

        With c and s the cosine and sine of the angle, e = effects and V = covariances:

            d = c·e[0] − s·e[1]        W = c²·V[0] − 2cs·V[1] + s²·V[2]
            F = shrinkage·dᵀW⁻¹d / instrument_count, minimised over the candidates for W

        `tests`, `angles` and the result have the same one-dimensional shape.
        """
        cosine = np.cos(angles)[:, None]
        sine = np.sin(angles)[:, None]
        effects = cosine * self.effects[0, tests] - sine * self.effects[1, tests]
        weights = np.array([cosine * cosine, -2 * cosine * sine, sine * sine])[:, None, :, :, None]
        covariance_terms = self.covariances[:, :, tests]
        covariances = (weights * covariance_terms).sum(axis=0)
        return np.sqrt(
            compute_min_wald_statistic(effects, covariances) * (self.shrinkage / self.instrument_count)[tests]
        )

    @cached_property
    def root_statistic_grid(self) -> FloatArray:
        """The square roots of the F statistics on the grid `_ANGLES`, of shape (tests, angles)."""
        tests = np.arange(len(self.df))
        if self.covariances.size > _MAX_VECTORIZED_ELEMENTS:
            return np.array([self._compute_root_statistics(tests, np.full(len(tests), angle)) for angle in _ANGLES]).T
        roots = self._compute_root_statistics(tests.repeat(len(_ANGLES)), np.tile(_ANGLES, len(tests)))
        return roots.reshape(len(tests), -1)

    def compute_p_value(self, tests: IntArray, distances: FloatArray) -> FloatArray:
        """Compute the two-sided p-value of the values that lie `distances` standard errors from the estimates.

        It is the upper tail of F(k, df) for k instruments, or of χ²(k) / k if df is infinite. It has shape (tests,).
        """
        statistic = self._compute_root_statistics(tests, np.arctan(distances)) ** 2
        count = self.instrument_count[tests]
        df = self.df[tests]
        return np.asarray(np.where(np.isinf(df), chdtrc(count, count * statistic), fdtrc(count, df, statistic)))

    def invert_test(self, tests: IntArray, alpha: FloatArray) -> FloatArray:
        """Invert each test to find the smallest and the largest value that it does not reject.

        Returns:
            The values in standard errors from the estimate, of shape (2, len(tests)). NaN if every value is rejected.
        """
        critical_roots = self._compute_critical_roots(tests, alpha)
        is_accepted = ~(self.root_statistic_grid[tests] > critical_roots[:, None])
        last_index = len(_ANGLES) - 1
        first_accepted = is_accepted.argmax(axis=1)
        last_accepted = last_index - is_accepted[:, ::-1].argmax(axis=1)
        lower = self._refine_boundary(tests, critical_roots, first_accepted, np.maximum(first_accepted - 1, 0))
        upper = self._refine_boundary(tests, critical_roots, last_accepted, np.minimum(last_accepted + 1, last_index))
        limits = [np.where(first_accepted == 0, -np.inf, lower), np.where(last_accepted == last_index, np.inf, upper)]
        return np.asarray(np.where(is_accepted.any(axis=1), limits, np.nan))

    def find_acceptance_set(self, test: int, alpha: float) -> FloatArray:
        """Find the disjoint intervals of values that one test does not reject.

        Returns:
            Their limits in standard errors from the estimate, of shape (interval count, 2).
        """
        critical_root = self._compute_critical_roots(np.array([test]), np.array([alpha]))
        is_accepted = ~(self.root_statistic_grid[test] > critical_root)
        crossings = np.flatnonzero(np.diff(is_accepted))
        boundaries = self._refine_boundary(
            np.full(len(crossings), test),
            critical_root,
            accepted_indices=np.where(is_accepted[crossings], crossings, crossings + 1),
            rejected_indices=np.where(is_accepted[crossings], crossings + 1, crossings),
        )
        limits = np.r_[-np.inf, boundaries, np.inf]
        is_limit = np.r_[is_accepted[0], np.ones(len(crossings), bool), is_accepted[-1]]
        return np.reshape(limits[is_limit], (-1, 2))

    def _compute_critical_roots(self, tests: IntArray, alpha: FloatArray) -> FloatArray:
        """Compute the square root of the upper `alpha` quantile of F(instrument_count, df), of shape (tests,)."""
        count = self.instrument_count[tests]
        df = self.df[tests]
        is_normal = np.isinf(df)
        critical_values = np.empty(len(df))
        critical_values[is_normal] = chdtri(count[is_normal], alpha[is_normal]) / count[is_normal]
        critical_values[~is_normal] = fdtri(count[~is_normal], df[~is_normal], 1 - alpha[~is_normal])
        return np.sqrt(critical_values)

    def _refine_boundary(
        self, tests: IntArray, critical_roots: FloatArray, accepted_indices: IntArray, rejected_indices: IntArray
    ) -> FloatArray:
        """Locate the boundary between two adjacent angles by regula falsi, in standard errors from the estimate."""
        accepted = np.array(
            [_ANGLES[accepted_indices], self.root_statistic_grid[tests, accepted_indices] - critical_roots]
        )
        rejected = np.array(
            [_ANGLES[rejected_indices], self.root_statistic_grid[tests, rejected_indices] - critical_roots]
        )
        for _ in range(_REFINEMENT_COUNT):
            width, rise = rejected - accepted
            angle = np.where(rise > 0, accepted[0] - accepted[1] * width / rise, accepted[0])
            excess = self._compute_root_statistics(tests, angle) - critical_roots
            accepted = np.where(excess > 0, accepted, [angle, excess])
            rejected = np.where(excess > 0, [angle, excess], rejected)
        return np.asarray(np.tan(angle))


def compute_min_wald_statistic(effects: FloatArray, covariances: FloatArray) -> FloatArray:
    """Compute the minimum of effectsᵀ·V⁻¹·effects over the positive definite candidates V, or 0 if there are none.

    `effects` has shape (tests, instruments), and `covariances` (candidates, tests, instruments, instruments). The
    result has shape (tests,).
    """
    if covariances.shape[-1] == 1:
        eigenvalues = covariances[..., 0]
        eigenvectors = np.ones(covariances.shape)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(covariances))
    projections = (effects[:, None, :] @ eigenvectors)[:, :, 0]
    is_positive_definite = eigenvalues[..., 0] > _MIN_RELATIVE_EIGENVALUE * eigenvalues[..., -1]
    statistics = (projections * projections / eigenvalues).sum(axis=-1)
    min_statistics = np.where(is_positive_definite, statistics, np.inf).min(axis=0)
    return np.where(np.isinf(min_statistics), 0.0, min_statistics)


@dataclass(frozen=True, eq=False)
class WeakInstrumentInterval(IntervalMethod):
    """Wald intervals, widened to contain the Anderson-Rubin confidence set.

    An interval is widened in the component of the estimate's error that it shares with each weakly identified
    coefficient.

    Attributes:
        test: The Anderson-Rubin tests.
        test_indices: The index in `test` of each weakly identified coefficient, or −1, of shape (coefficients, m).
        correlations: The correlations of those coefficients with the estimates, of the same shape.
        is_anderson_rubin: Whether each interval has the limits of the Anderson-Rubin set itself, of shape (m,).
        description: The name of the method in reports.
    """

    test: AndersonRubinTest
    test_indices: IntArray
    correlations: FloatArray
    is_anderson_rubin: BoolArray
    description: str

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute the limits, each of shape (m,). Their distance from the estimate, in standard errors, is

            sqrt(t² + Σ rho²·(max(|t|, d)² − t²))

        The sum is over the weakly identified coefficients, with correlation rho and an Anderson-Rubin limit at
        distance d. t is the Wald critical value.
        """
        tail = np.broadcast_to(alpha / sides, self.estimate.shape)
        t = compute_t_critical_value(tail, self.df)
        rho = self.correlations
        is_weak = (self.test_indices >= 0) & (np.abs(rho) > _MIN_CORRELATION)
        test_alpha = np.minimum(2 * tail, 1.0)[is_weak.nonzero()[1]]
        test_limits = np.zeros((2, *is_weak.shape))
        test_limits[:, is_weak] = self.test.invert_test(self.test_indices[is_weak], test_alpha)
        distances = np.where(rho < 0, [test_limits[1], -test_limits[0]], [-test_limits[0], test_limits[1]])
        excess = np.where(is_weak, rho * rho * (np.fmax(np.abs(t), distances) ** 2 - t * t), 0.0)
        widened_distances = np.sign(t) * np.sqrt(t * t + excess.sum(axis=1))
        lower_distance, upper_distance = np.where(self.is_anderson_rubin, distances[:, 0], widened_distances)
        return self.estimate - self.std_error * lower_distance, self.estimate + self.std_error * upper_distance

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Compute the Anderson-Rubin p-value where `is_anderson_rubin` is true, and invert the interval elsewhere."""
        p_values = super().compute_p_value(null, side, level)
        distances = ((null - self.estimate) / self.std_error)[self.is_anderson_rubin]
        two_sided = self.test.compute_p_value(
            self.test_indices[0, self.is_anderson_rubin], distances * self.correlations[0, self.is_anderson_rubin]
        )
        if side == "both":
            p_values[self.is_anderson_rubin] = two_sided
        else:
            favors_alternative = distances < 0 if side == "lower" else distances > 0
            p_values[self.is_anderson_rubin] = np.where(favors_alternative, two_sided / 2, 1 - two_sided / 2)
        return p_values

    def describe_confidence_sets(self, request: IntervalOptions) -> dict[int, str]:
        """List the disjoint intervals of each Anderson-Rubin set that has several."""
        alpha = min(2 * request.tail_probability, 1.0)
        is_endogenous = (self.test_indices >= 0) & (np.abs(self.correlations) > _PERFECT_CORRELATION)
        descriptions = {}
        for row, index in np.argwhere(is_endogenous).tolist():
            distances = self.test.find_acceptance_set(self.test_indices[row, index], alpha)
            if len(distances) > 1:
                limits = self.estimate[index] + self.std_error[index] * self.correlations[row, index] * distances
                interval_text = " and ".join(
                    f"{lower:.4g} to {upper:.4g}" for lower, upper in np.sort(limits.ravel()).reshape(-1, 2)
                )
                descriptions[index] = (
                    f"the Anderson-Rubin set is {interval_text}. The interval also spans the rejected values between."
                )
        return descriptions

    def describe_method(self) -> str:
        """Return the stored description."""
        return self.description
