"""Monte Carlo study of an estimator under a user-defined data-generating process."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from confint._src.base.argument_types import Seed
from confint._src.base.errors import InvalidInputError, format_value
from confint._src.postestimation.simulation.from_generator import simulate_estimators
from confint._src.resampling.batching import derive_seed, validate_integer
from confint._src.results.estimates import Result
from confint._src.results.simulation import Simulation, wrap_study


def simulate(
    estimator: Callable[[Any], Result] | Mapping[str, Callable[[Any], Result]],
    draw: Callable[[np.random.Generator], Any],
    truth: ArrayLike | Mapping[str, float],
    universes: int = 10_000,
    seed: Seed = None,
) -> Simulation:
    """Measure the coverage of an estimator's intervals on simulated data.

    Args:
        estimator: A function from data to a confint result. A dict of named estimators compares them on the same
            replications.
        draw: A function from a NumPy Generator to the data of one replication.
        truth: The true value: a number, a list with one value per term, or a dict for the terms of interest.
        universes: The number of replications.
        seed: An integer, for reproducible results.

    Returns:
        A `Simulation` with the estimates and confidence limits of every replication.

    Raises:
        InvalidInputError: If an argument is invalid, `truth` does not match the terms, or the estimators use different
            confidence levels.
        NotEstimableError: If an estimator fails in each of the first 200 replications.

    Examples:
        >>> import confint as ci
        >>> simulation = ci.simulate(ci.mean, lambda rng: rng.normal(size=20), truth=0, universes=200, seed=1)
    """
    replication_count = validate_integer("universes", universes, 2)
    base_seed = derive_seed(seed)
    functions = list(estimator.values()) if isinstance(estimator, Mapping) else [estimator]
    if not functions or not all(map(callable, functions)):
        raise InvalidInputError(
            f"estimator={format_value(estimator)} must be a function, such as ci.mean, or a nonempty dict of functions."
        )
    if not callable(draw):
        raise InvalidInputError(
            f"draw={format_value(draw)} must be a function, such as lambda rng: rng.normal(size=20)."
        )
    return wrap_study(simulate_estimators(estimator, draw, truth, replication_count, base_seed, result_type=Result))
