"""The `ResamplingPlan` contract, for the built-in plans and for one that the library does not define."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from estimator_cases import ESTIMATORS
from scipy import linalg
from support import assert_close, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.postestimation.bootstrap_driver import BootstrapTarget, run_bootstrap
from confint._src.postestimation.fit_replicates import FittedSource
from confint._src.postestimation.refitting import RefitEngine
from confint._src.resampling import wild
from confint._src.resampling.bootstrap_plans import (
    CircularBlockPlan,
    MultinomialPlan,
    PigeonholePlan,
    StratifiedPlan,
    build_population,
)
from confint._src.resampling.plans import RowWeightPlan, SubsetPlan
from confint._src.resampling.units import ResamplingUnits, RowUnits

VALUES = np.random.default_rng(3).lognormal(sigma=0.6, size=80)


@dataclass
class FixedWeightPlan(RowWeightPlan):
    """Given replicate weights, of shape (replicates, units), as a survey publishes them."""

    units: ResamplingUnits
    weights: np.ndarray
    variance_factor: float = 1.0

    @property
    def replicate_count(self):
        return len(self.weights)

    @property
    def scale(self):
        return self.variance_factor

    def draw_weights(self, replicates):
        return self.weights[replicates.start : replicates.stop]


def build_fitted_source(result):
    return FittedSource(RefitEngine.from_table(result._table, np.arange(np.size(result.estimate)), "bootstrap()"))


@pytest.mark.parametrize("options", [{}, {"cluster": "g", "weights": "w"}, {"by": "arm", "counts": "k"}], ids=str)
@pytest.mark.parametrize("name", ["mean", "quantile", "ols", "logit", "glm", "huber"])
def test_fixed_noninteger_weights_match_weighted_fits(name, options):
    data = make_sample_data(160, 20)
    unit_indices = data.g.to_numpy() if "cluster" in options else np.arange(160)
    counts = data.k.to_numpy(float) if "counts" in options else None
    units = build_population(np.arange(160), unit_indices if "cluster" in options else None, counts=counts).units
    multipliers = np.random.default_rng(0).uniform(0.3, 1.7, (3, units.unit_count))
    multipliers[1, 5] = 0
    plan = FixedWeightPlan(units, multipliers if counts is None else multipliers * counts)
    base_weights = data.w if "weights" in options else 1
    with suppress_inference_warnings():
        source = build_fitted_source(ESTIMATORS[name](data, **options))
        expected = [
            np.atleast_1d(ESTIMATORS[name](data.assign(w=base_weights * row), **options | {"weights": "w"}).estimate)
            for row in multipliers[:, unit_indices]
        ]
    with force_strategies(replicate_algorithm="refitting"):
        assert_close(source.compute_replicates(plan).values, expected, 1e-6)
    assert_close(source.compute_replicates(plan).values, expected, 1e-6)


def test_driver_applies_scale_of_fay_weights():
    """Fay's weights 1 ± 0.5 on balanced half-samples reproduce the variance of a mean of two rows per stratum."""
    signs = np.tile(linalg.hadamard(8)[:, 1:], (5, 1))
    weights = 1 + 0.5 * np.stack([signs, -signs], axis=2).reshape(40, 14)
    plan = FixedWeightPlan(RowUnits(np.arange(14)), weights, variance_factor=1 / 0.5**2)
    result = ci.mean(VALUES[:14])
    target = BootstrapTarget(["mean"], np.array([result.estimate]), np.array([True]), result._table.interval_options, 7)
    distribution = run_bootstrap(target, build_fitted_source(result), plan, "percentile", "half-samples")
    assert_close(distribution.values.var(), (np.diff(VALUES[:14].reshape(7, 2)) ** 2).sum() / 14**2)
    with pytest.raises(ci.UnsupportedOptionError, match="bca"):
        run_bootstrap(target, build_fitted_source(result), plan, "bca", "half-samples")


ROWS = np.arange(24)
CLUSTER_PLAN = StratifiedPlan.from_population(build_population(ROWS, ROWS % 8, ROWS % 2), 6, 1)
ROW_WEIGHT_PLANS = {
    "rows": StratifiedPlan.from_population(build_population(ROWS), 6, 1),
    "stratified clusters": CLUSTER_PLAN,
    "counts": MultinomialPlan.from_population(build_population(ROWS, counts=1.0 + ROWS % 3), 6, 1),
    "blocks": replace(CircularBlockPlan.from_population(build_population(ROWS, ROWS // 2), 6, 1), block_length=5),
    "multiway": PigeonholePlan.from_dimensions(ROWS, [ROWS % 4, ROWS // 4], 6, 1, None),
    "jackknife": CLUSTER_PLAN.build_jackknife(),
    "subset": SubsetPlan(CLUSTER_PLAN, np.array([0, 2, 3, 4, 5])),
}
PLANS = ROW_WEIGHT_PLANS | {"wild": wild.WildPlan(6, 1, ROWS)}


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_plan_weights_depend_only_on_replicate_index(plan):
    np.testing.assert_array_equal(plan.draw_weights(range(2, 5)), plan.draw_weights(range(plan.replicate_count))[2:5])


@pytest.mark.parametrize("plan", ROW_WEIGHT_PLANS.values(), ids=ROW_WEIGHT_PLANS)
def test_plan_rows_match_plan_weights(plan):
    batch = plan.draw_rows(range(2, 5))
    actual = np.zeros((3, len(ROWS)))
    np.add.at(actual, (batch.resample_indices, batch.row_indices), 1 if batch.counts is None else batch.counts)
    unit_indices = np.arange(plan.units.unit_count)
    expected = plan.draw_weights(range(2, 5))[:, plan.units.repeat_per_row(unit_indices, unit_indices)]
    np.testing.assert_array_equal(actual[:, plan.units.row_order], expected)
