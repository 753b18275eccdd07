"""Computations on a fitted result: contrasts, comparisons, predictions, marginal effects and resampling."""
