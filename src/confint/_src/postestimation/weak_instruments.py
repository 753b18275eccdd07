"""Weak-instrument intervals for quantities that are derived from a fit, widened like the fit's coefficients."""

import numpy as np
from scipy import sparse

from confint._src.intervals.instruments import WeakInstrumentInterval
from confint._src.intervals.wald import WaldInterval
from confint._src.model.inference_table import Linearization
from confint._src.postestimation.contrasts import compute_combination_covariance

_PAIRS_PER_BATCH = 200  # (quantity, coefficient) pairs whose joint covariance is computed at once


def build_weak_instrument_interval(
    linearization: Linearization, wald_interval: WaldInterval, fit_interval: WeakInstrumentInterval
) -> WeakInstrumentInterval:
    """Widen the Wald intervals of derived quantities to allow for weak instruments.

    A quantity depends on each weakly identified coefficient of every group that it uses. It gets those coefficients'
    Anderson-Rubin tests, and its correlation with each of them.

    Args:
        linearization: The Jacobian of the quantities in their parent's estimates.
        wald_interval: The estimates, standard errors and df of the quantities.
        fit_interval: The interval method of the original fit.
    """
    description = fit_interval.description
    if not linearization.is_linear:
        description += ", by the delta method"
    quantity_count = len(wald_interval.estimate)

    jacobian = linearization.compute_root_jacobian()
    root = linearization.parent.root

    # List the distinct (quantity, test) pairs. A quantity's tests fill consecutive slots, and -1 marks an empty slot.
    entries = jacobian.tocoo()
    entry_tests = fit_interval.test_indices[:, entries.col]
    needs_test = (entry_tests >= 0) & (wald_interval.std_error > 0)[entries.row]
    entry_quantities = np.broadcast_to(entries.row, entry_tests.shape)
    quantity_indices, test_indices = np.unique([entry_quantities[needs_test], entry_tests[needs_test]], axis=1)
    slots = np.arange(len(quantity_indices)) - np.searchsorted(quantity_indices, quantity_indices)
    shape = (slots.max(initial=0) + 1, quantity_count)
    tests_by_slot = np.full(shape, -1)
    tests_by_slot[slots, quantity_indices] = test_indices

    correlations = np.zeros(shape)
    coefficient_weights = sparse.eye_array(jacobian.shape[1], format="csr")[
        fit_interval.test.estimate_indices[test_indices]
    ]
    for start in range(0, len(quantity_indices), _PAIRS_PER_BATCH):
        pairs = slice(start, start + _PAIRS_PER_BATCH)
        weights = sparse.vstack([jacobian[quantity_indices[pairs]], coefficient_weights[pairs]])
        covariance = compute_combination_covariance(root, weights, joint=True).unscaled_covariance
        assert covariance is not None
        std_error_products = np.sqrt(covariance.diagonal()).reshape(2, -1).prod(axis=0)
        pair_covariances = covariance.diagonal(len(std_error_products))
        correlations[slots[pairs], quantity_indices[pairs]] = (pair_covariances / std_error_products).clip(-1, 1)

    # A multiple of a single Anderson-Rubin estimate has the same confidence set, rescaled.
    uses_one_coefficient = np.diff(jacobian.indptr) == 1
    uses_anderson_rubin = abs(jacobian) @ fit_interval.is_anderson_rubin > 0
    is_anderson_rubin = (
        uses_one_coefficient & uses_anderson_rubin & (tests_by_slot[0] >= 0) & linearization.is_linear_in_root
    )
    return WeakInstrumentInterval(
        estimate=wald_interval.estimate,
        std_error=wald_interval.std_error,
        df=wald_interval.df,
        test=fit_interval.test,
        test_indices=tests_by_slot,
        correlations=correlations,
        is_anderson_rubin=is_anderson_rubin,
        description=description,
    )
