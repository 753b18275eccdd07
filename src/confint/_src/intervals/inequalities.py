"""Margins of error for a mean from concentration inequalities, which are valid at every sample size n.

Throughout, `n` and the margin have shape (m,), and `alpha` is a scalar or has that shape.
"""

import numpy as np

from confint._src.base.arrays import FloatArray


def compute_chebyshev_margin(alpha: FloatArray | float, sides: int, n: FloatArray, sd: float) -> FloatArray:
    """Compute Chebyshev's margin, sd / sqrt(alpha·n), for a standard deviation of at most `sd`.

    A one-sided margin uses Cantelli's sharper inequality, which multiplies it by sqrt(1 − alpha).
    """
    return np.asarray(sd * np.sqrt((1 if sides == 2 else 1 - alpha) / (alpha * n)))


def compute_hoeffding_margin(alpha: FloatArray | float, sides: int, n: FloatArray, width: float) -> FloatArray:
    """Compute Hoeffding's (1963) margin, width·sqrt(log(sides / alpha) / 2n), for values in a range of this `width`."""
    return np.asarray(width * np.sqrt(np.log(sides / alpha) / (2 * n)))


def compute_bernstein_margin(
    alpha: FloatArray | float, sides: int, n: FloatArray, width: float, sd: float
) -> FloatArray:
    """Compute Bernstein's margin, for values in a range of this `width` with a known standard deviation `sd`.

    With L = log(sides / alpha) / n, it is width·L / 3 + sqrt((width·L / 3)² + 2·sd²·L), which inverts the bound
    exp(−n·margin² / (2·sd² + 2·width·margin / 3)) (Boucheron, Lugosi and Massart, 2013, section 2.8).
    """
    log_term = np.log(sides / alpha) / n
    return np.asarray(width * log_term / 3 + np.sqrt((width * log_term / 3) ** 2 + 2 * sd**2 * log_term))


def compute_empirical_bernstein_margin(
    alpha: FloatArray | float, sides: int, n: FloatArray, width: float, sd: FloatArray
) -> FloatArray:
    """Compute Maurer and Pontil's (2009) margin, for values in a range of this `width` with sample deviation `sd`.

    With L = log(2·sides / alpha), it is sd·sqrt(2L / n) + 7·width·L / (3(n − 1)). It is infinite unless n > 1.
    """
    log_term = np.log(2 * sides / alpha)
    margin = sd * np.sqrt(2 * log_term / n) + 7 * width * log_term / (3 * (n - 1))
    return np.asarray(np.where(n > 1, margin, np.inf))
