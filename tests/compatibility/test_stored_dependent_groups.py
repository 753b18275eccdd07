"""A pickled fit combines groups that share clusters as it did before pickling."""

import pickle

import numpy as np
import pandas as pd
import pytest

import confint as ci
from confint._src.base.strategies import force_strategies

pytestmark = pytest.mark.filterwarnings("ignore::confint.InferenceWarning")


def make_shared_cluster_data(row_count=300):
    rng = np.random.default_rng(5)
    firm = rng.geometric(0.15, row_count).clip(max=18)
    data = pd.DataFrame(
        {
            "firm": firm,
            "arm": np.where(firm == 2, "a", rng.choice(list("abc"), row_count)),
            "year": rng.integers(0, 60, row_count),
            "region": rng.integers(0, 7, row_count),
            "x": rng.exponential(size=row_count),
            "z": rng.normal(size=row_count),
            "w": rng.uniform(0.5, 3, row_count),
        }
    )
    data["y"] = data.x + rng.normal(size=19)[firm] + rng.normal(size=row_count)
    data["event"] = (data.y > 1).astype(int)
    return data


def assert_same_inference(stored, original):
    for column in ("estimate", "std_error", "df", "lower", "upper", "p_value"):
        np.testing.assert_allclose(stored.to_frame()[column], original.to_frame()[column], rtol=1e-8, err_msg=column)
    np.testing.assert_allclose(stored.covariance, original.covariance, rtol=1e-8, atol=1e-14)
    assert stored.notes == original.notes


@pytest.mark.parametrize(
    "options",
    [
        {"cluster": "firm"},
        {"cluster": "firm", "weights": "w"},
        {"cluster": "firm", "vcov": "CR1"},
        {"cluster": "firm", "vcov": "CR2", "weights": "w"},
        {"cluster": ["firm", "region"]},
        {"time": "year"},
        {"time": "year", "vcov": "HAC", "lags": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("estimator", "model"), [(ci.mean, "y"), (ci.ols, "y ~ x + z"), (ci.ols, "y ~ x | region"), (ci.logit, "event ~ z")]
)
def test_stored_comparison_matches_original(estimator, model, options):
    original = estimator(model, make_shared_cluster_data(), by="arm", **options)
    assert_same_inference(pickle.loads(pickle.dumps(original)).compare(), original.compare())


def test_stored_sum_of_several_terms_and_groups_matches_original():
    original = ci.ols("y ~ x + z", make_shared_cluster_data(), by="arm", cluster="firm")
    stored = pickle.loads(pickle.dumps(original))
    expression = "x + 3 * z - Intercept"
    assert_same_inference(stored.derive(expression).compare(), original.derive(expression).compare())


@pytest.mark.parametrize("df", [None, np.inf])
def test_stored_comparison_beyond_size_limit_is_labelled(df):
    with force_strategies(max_basis_contrasts=0):
        original = ci.mean("y", make_shared_cluster_data(), by="arm", cluster="firm", df=df)
        assert "approximate" in pickle.loads(pickle.dumps(original)).compare().method


@pytest.mark.parametrize("seed", range(12))
def test_stored_df_with_dominant_cluster_are_exact_or_labelled_lower_bound(seed):
    rng = np.random.default_rng(seed)
    data = dict(zip("xyz", rng.normal(size=(3, 200)), strict=True)) | {"firm": rng.integers(20, size=200)}
    data["x"][:2] = 1000
    original = ci.ols("y ~ x + z", data | {"arm": np.arange(200) % 2}, by="arm", cluster="firm")
    actual = pickle.loads(pickle.dumps(original)).compare()
    expected = original.compare()
    np.testing.assert_allclose(actual.std_error, expected.std_error, rtol=1e-6)
    if "lower bound" in actual.method:
        assert (actual.df <= expected.df * (1 + 1e-6)).all()
    else:
        np.testing.assert_allclose(1 / actual.df, 1 / expected.df, atol=1e-6)


def test_stored_comparison_does_not_read_modified_data():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=400), "arm": np.arange(400) % 2, "firm": rng.integers(20, size=400)}
    with force_strategies(column_protection="checksum"):
        original = ci.mean("y", data, by="arm", cluster="firm")
    original.compare()
    data["y"] *= 10
    with pytest.raises(ci.InferenceError, match="pickled"):
        pickle.loads(pickle.dumps(original)).compare()


def test_stored_size_does_not_grow_with_cluster_count():
    def get_pickle_size(cluster_count):
        rng = np.random.default_rng(0)
        data = {
            "y": rng.normal(size=20_000),
            "arm": rng.integers(20, size=20_000),
            "firm": np.arange(20_000) % cluster_count,
        }
        return len(pickle.dumps(ci.mean("y", data, by="arm", cluster="firm", vcov="CR1")))

    assert get_pickle_size(4_000) < 1.05 * get_pickle_size(40)
