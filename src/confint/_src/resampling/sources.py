"""The `ReplicateSource` contract: estimates that can be recomputed under the weights of a resampling plan."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.diagnostics import Diagnostic
from confint._src.intervals.bootstrap import WildBootstrapInversionInterval

Plan_contra = TypeVar("Plan_contra", contravariant=True)


class Replicates(NamedTuple):
    """The replicates of m estimates under a plan of R replicates.

    Attributes:
        values: The replicates, of shape (R, m); NaN where one failed.
        first_failure: The reason that the first failed replicate failed.
        std_errors: For a studentized interval, the standard errors of the replicates, of shape (R, m), and those of
            the original data, of shape (m,).
        inversion: For a studentized interval, the inverted bootstrap test, in place of `std_errors`.
        is_estimable: Whether each estimate can have an interval, if the source excludes any.
        notes: Notes to report with the intervals.
        description: A description of the replicates, if the source refines that of the plan.
    """

    values: FloatArray
    first_failure: str | None = None
    std_errors: tuple[FloatArray, FloatArray] | None = None
    inversion: WildBootstrapInversionInterval | None = None
    is_estimable: BoolArray | None = None
    notes: Sequence[Diagnostic] = ()
    description: str | None = None


class ReplicateSource(Protocol[Plan_contra]):
    """Estimates that can be recomputed under each replicate of a plan. The type parameter is the plans it accepts."""

    def compute_replicates(self, plan: Plan_contra) -> Replicates:
        """Compute the estimates under each replicate of `plan`."""
        ...

    def compute_studentized_replicates(self, plan: Plan_contra) -> Replicates:
        """Compute the estimates under each replicate of `plan`, with `std_errors` or `inversion`."""
        ...
