"""The seeded data of the speed benchmarks. Throughout, n is the row count and p the regressor count."""

from functools import cache

import numpy as np
import pandas as pd


def list_regressors(p):
    """List the names of the first p regressors."""
    return [f"x{j}" for j in range(p)]


def build_formula(response, p):
    """Build the formula that regresses `response` on the first p regressors."""
    return f"{response} ~ " + " + ".join(list_regressors(p))


@cache
def make_table(n, p, cluster_count=1000):
    """Generate correlated regressors, three responses and the cluster column `g`.

    Some regressors are far from zero, and every fifth is binary. `y` is heteroskedastic and has a cluster effect,
    `event` is binary, and `count` is overdispersed.
    """
    rng = np.random.default_rng(n + p)
    common_factor = rng.normal(size=n)
    cluster = rng.permutation(n) % cluster_count
    columns = {}
    eta = np.zeros(n)
    for j, name in enumerate(list_regressors(p)):
        x = 0.6 * common_factor + 0.8 * rng.normal(size=n)
        eta += rng.normal() * x / np.sqrt(p)
        columns[name] = (x > 0.5) * 1.0 if j % 5 == 4 else x * (1 + j) + 10 * (j % 3)
    cluster_effect = rng.normal(size=cluster_count)[cluster]
    columns["y"] = eta + cluster_effect + rng.normal(size=n) * (1 + 0.5 * np.abs(common_factor))
    columns["event"] = (rng.random(n) < 1 / (1 + np.exp(0.5 - eta))) * 1.0
    columns["count"] = rng.poisson(np.exp(0.3 * eta) * rng.gamma(4, 0.25, n)) * 1.0
    return pd.DataFrame(columns | {"g": cluster})


@cache
def make_design_matrix(n, p):
    """Stack an intercept and the regressors of `make_table`, with shape (n, p + 1)."""
    return np.c_[np.ones(n), make_table(n, p).iloc[:, :p]]


@cache
def make_panel(n, p, is_well_connected):
    """Add worker and firm effects to `make_table`.

    Unless the panel is well connected, few workers change firm, and only to a firm with a nearby index.
    """
    rng = np.random.default_rng(n)
    panel = make_table(n, p).copy()
    if is_well_connected:
        panel["worker"] = rng.integers(n // 40, size=n)
        panel["firm"] = rng.integers(n // 4000, size=n)
    else:
        worker = rng.permutation(n) // 10
        panel["worker"] = worker
        panel["firm"] = worker // 23 + (rng.random(n) < 0.1) * rng.integers(1, 4, n)
    for factor in ("worker", "firm"):
        effect = rng.normal(size=panel[factor].max() + 1)[panel[factor]]
        panel["y"] = panel.y + effect
        panel["x0"] = panel.x0 + 0.5 * effect
    return panel


@cache
def make_sweep_table(n, p):
    """Add to `make_table` the categories, clusters, weights and ill-conditioned columns that the sweep uses."""
    rng = np.random.default_rng(n)
    table = make_table(n, p, max(min(1000, n // 5), 2)).copy()
    make_table.cache_clear()
    permutation = rng.permutation(n)
    for level_count in (5, 500):
        labels = np.array([f"level {k}" for k in range(level_count)], object)
        table[f"c{level_count}"] = pd.array(labels[permutation % min(level_count, max(n // 10, 2))], "str")
    table["id"] = pd.array(np.array([f"user-{k:06}" for k in range(1000)], object)[table.g], "str")
    table["pair"] = permutation // 2
    table["large_cluster"] = permutation % max(n // 100_000, 5)
    table["small_group"] = permutation % min(100_000, n // 10)
    table["w"] = rng.uniform(0.5, 2, n)
    table["t"] = np.arange(n)
    table["h"] = rng.integers(max(int(n**0.4), 4), size=n)
    table["incomplete"] = table.x0.where(rng.random(n) > 0.05)
    table["collinear"] = table.x0 + 1e-5 * rng.normal(size=n)
    table["rare"] = (permutation < max(n // 2000, 8)) * 1.0
    table["size"] = rng.gamma(2, 1, n)
    table["z"] = table.x0 + rng.normal(size=n)
    return table
