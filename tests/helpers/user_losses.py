"""Losses and estimating equations on the columns of `make_sample_data`, written as a user would."""

import jax.numpy as jnp

LINEAR_START = {"a": 0.0, "b": 0.0}


def compute_squared_loss(theta, row):
    return (row["y"] - theta["a"] - theta["b"] * row["x"]) ** 2


def compute_logistic_loss(theta, row):
    eta = theta["a"] + theta["b"] * row["z"]
    return jnp.logaddexp(0, eta) - row["b"] * eta


def evaluate_normal_equations(theta, row):
    residual = row["y"] - theta["a"] - theta["b"] * row["x"]
    return residual, residual * row["x"]
