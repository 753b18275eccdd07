"""The contract of a covariance estimator, and the specification that pairs one with its options."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import Diagnostic
from confint._src.covariance.sums import CovarianceOutput, SandwichSums
from confint._src.frame.dependence import ClusterPartition, DependenceStructure, SamplingUnits
from confint._src.frame.model_frame import ModelFrame
from confint._src.losses.capabilities import Capability, CurvatureType
from confint._src.solvers.solution import ModelSolution

DEFAULT_VCOV_NAME = "calibrated"


class UnitSummary(NamedTuple):
    """What the covariance of a fit's K groups found out about their units.

    Attributes:
        dependence: The clusters and time index, or None for independent rows.
        n: The sample size of each group, (K,).
        unit_counts: The number of units of each group, (K,).
        lags: The HAC lag count of each group that has a fit, or None.
    """

    dependence: SamplingUnits | None
    n: FloatArray
    unit_counts: FloatArray
    lags: FloatArray | None


@dataclass(frozen=True)
class CovarianceEstimator(ABC):
    """A formula for the variance of a contrast c: |c|² · two factors · meat, with its degrees of freedom.

    An estimator sees a model only through its `ScoreProvider`. It has no state: the options are in the
    `CovarianceSpec`. To add one, subclass `SandwichEstimator` in `covariance/estimators/` and list it in
    `covariance/parser.py`.

    Attributes:
        name: The `vcov` argument that selects it, or for a default its own name.
        is_default: Whether it is one of the estimators that vcov="calibrated" selects. A default may add safeguards to
            its formula, and to what is derived from it. A named estimator is the published formula alone.
        is_model_based: Whether it assumes that the model is correct, and so reads no scores.
        required_capabilities: What it needs of the loss.
        curvature_type: The version of the loss's derivatives that it uses.
        leverage_exponent: The power of 1 − leverage by which a score is divided: 0, ½ or 1.
        needs_max_leverage: Whether `compute_row_exponents` uses the largest leverage, which costs a pass.
        uses_precisions: Whether the adjustment of a cluster depends on the precisions of its observations.
        is_trace_calibrated: Whether the factor is 1 / tr Q, in the notation of `covariance.sums`.
        defaults_to_satterthwaite: Whether the df are Satterthwaite's unless `df` says otherwise.
        accepts_satterthwaite: Whether df="satterthwaite" can be requested.
        accepts_clusters: Whether it can be combined with `cluster`. The same holds for `time` and `lags`.
        has_independent_units: Whether the meat has no products of different units' scores.
    """

    name: ClassVar[str]
    is_default: ClassVar[bool] = False
    is_model_based: ClassVar[bool] = False
    required_capabilities: ClassVar[frozenset[Capability]] = frozenset()
    curvature_type: ClassVar[CurvatureType] = CurvatureType.OBSERVED
    leverage_exponent: ClassVar[float] = 0.0
    needs_max_leverage: ClassVar[bool] = False
    uses_precisions: ClassVar[bool] = False
    is_trace_calibrated: ClassVar[bool] = False
    defaults_to_satterthwaite: ClassVar[bool] = False
    accepts_satterthwaite: ClassVar[bool] = True
    accepts_clusters: ClassVar[bool] = False
    accepts_time: ClassVar[bool] = False
    accepts_lags: ClassVar[bool] = False
    has_independent_units: ClassVar[bool] = True

    @abstractmethod
    def accumulate_sums(
        self,
        solution: ModelSolution,
        spec: "CovarianceSpec",
        dependence: SamplingUnits | None,
        contrasts: FloatArray,
        output: CovarianceOutput,
    ) -> list[SandwichSums]:
        """Accumulate the meat and the other sums of whitened unit-length `contrasts`, (K, q, p).

        Returns:
            One set of sums or, with multiway clusters, one for each cluster dimension and intersection.
        """

    def compute_unit_count_factor(self, unit_counts: FloatArray) -> FloatArray:
        """Compute the factor of the meat that depends on the number of units G, (K,).

        With multiway clusters, each dimension and intersection has its own.
        """
        return np.ones(len(unit_counts))

    def compute_model_factor(self, solution: ModelSolution, sums: SandwichSums) -> FloatArray | float:
        """Compute any other factor of the meat, such as a dispersion or a correction for p, as (K, 1) or (K, q)."""
        return 1.0

    def compute_df(self, solution: ModelSolution, spec: "CovarianceSpec", sums: SandwichSums) -> FloatArray:
        """Compute the df of each group, (K,), if not Satterthwaite's: G − 1 for G clusters, or else the residual df."""
        return solution.df_residual if spec.cluster_label is None else sums.unit_counts - 1

    def validate_dependence(self, spec: "CovarianceSpec") -> None:
        """Raise an error if `spec` lacks a column that this estimator needs."""
        return

    def simplify_spec(self, solution: ModelSolution, spec: "CovarianceSpec") -> "CovarianceSpec":
        """Return a cheaper specification that gives the same result for the independent rows of `solution`."""
        return spec

    def compute_row_exponents(self, relative_leverage: FloatArray, max_relative_leverage: FloatArray) -> FloatArray:
        """Compute the power of 1 − leverage that divides each row's squared score, if that differs between rows.

        Args:
            relative_leverage: Each row's leverage over the mean, n·h / p, of shape (m,).
            max_relative_leverage: The largest such value in each row's group if `needs_max_leverage`, else NaN.
        """
        return np.full(len(relative_leverage), 2 * self.leverage_exponent)

    @property
    def has_row_exponents(self) -> bool:
        """Whether `compute_row_exponents` is overridden. If not, the row pass has cheaper formulas."""
        return type(self).compute_row_exponents is not CovarianceEstimator.compute_row_exponents

    def get_unit_spec(self, spec: "CovarianceSpec") -> "CovarianceSpec":
        """Return the specification that gives each unit's influence values, for `sum_influence_products`."""
        return spec

    def sum_influence_products(
        self, influence: Any, unit_ids: IntArray, dependence: SamplingUnits | None, lags: FloatArray | None
    ) -> FloatArray:
        """Compute the meat, (q, q), from the dense or sparse `influence`, (G, q), of the sorted `unit_ids`."""
        products = influence.T @ influence
        return np.asarray(products if isinstance(products, np.ndarray) else products.toarray())

    def build_shared_partitions(self, dependence: DependenceStructure, frame: ModelFrame) -> list[ClusterPartition]:
        """Build the partitions into units that all groups have in common.

        Groups that are consecutive in time keep separate time blocks. Groups that overlap in time get the same blocks.
        """
        interval_codes = None
        if dependence.time is not None and frame.groups is not None:
            interval_codes = dependence.time.assign_disjoint_intervals(frame.row_indices, frame.groups.codes)
        return list(dependence.generate_partitions(frame.size, frame.row_indices, interval_codes))

    def generate_diagnostics(
        self, spec: "CovarianceSpec", units: UnitSummary
    ) -> Iterator[tuple[Diagnostic, BoolArray]]:
        """Yield each caveat of this estimator, with a mask, (K,), of the groups that it applies to."""
        yield from ()

    def describe_time_units(self, time_name: str) -> str:
        """Describe the units that the time column defines."""
        return f"blocks of {time_name}"

    def describe_errors(self, spec: "CovarianceSpec") -> str:
        """Describe the standard errors."""
        name = "calibrated jackknife" if self.is_trace_calibrated else self.name
        clusters = "" if spec.cluster_label is None else f" clustered by {spec.cluster_label}"
        return f"{name} standard errors{clusters}"

    def describe_tuning(self, spec: "CovarianceSpec", units: UnitSummary) -> str:
        """Describe any bandwidth, as a suffix of the method's description."""
        return ""


@dataclass(frozen=True)
class CovarianceSpec:
    """The covariance estimator and reference distribution that a call requests.

    Attributes:
        estimator: The estimator.
        cluster_names: The name of each cluster dimension.
        time_name: The name of the time column.
        lags: The HAC lag count, or None to select it automatically.
        df: The `df` argument, or None for the estimator's default.
    """

    estimator: CovarianceEstimator
    cluster_names: tuple[str, ...] = ()
    time_name: str | None = None
    lags: int | None = None
    df: float | Literal["satterthwaite"] | None = None

    @property
    def name(self) -> str:
        """The `vcov` argument, for messages."""
        return DEFAULT_VCOV_NAME if self.estimator.is_default else self.estimator.name

    @property
    def estimator_name(self) -> str:
        """The name of the estimator, which tells the defaults apart in a stored result."""
        return self.estimator.name

    @property
    def cluster_label(self) -> str | None:
        """The label of the units, or None if they are rows."""
        time_labels = [] if self.time_name is None else [self.estimator.describe_time_units(self.time_name)]
        return " and ".join([*self.cluster_names, *time_labels]) or None

    @property
    def is_multiway(self) -> bool:
        """Whether there are several cluster dimensions. Time blocks count as one dimension."""
        return len(self.cluster_names) + (self.time_name is not None) > 1

    @property
    def leverage_exponent(self) -> float:
        """The power of 1 − leverage by which a score is divided."""
        return self.estimator.leverage_exponent

    @property
    def has_satterthwaite_df(self) -> bool:
        """Whether the degrees of freedom are Satterthwaite's."""
        return self.estimator.defaults_to_satterthwaite if self.df is None else self.df == "satterthwaite"

    @property
    def needs_traces(self) -> bool:
        """Whether the trace sums of `covariance.sums` are required."""
        return self.estimator.is_trace_calibrated or self.has_satterthwaite_df

    def describe_method(self, normal: bool) -> str:
        """Describe the standard errors and the reference distribution, which is z if `normal` is true."""
        t_distribution = "t with Satterthwaite df" if self.has_satterthwaite_df else "t"
        return f"{self.estimator.describe_errors(self)}, {'z' if normal else t_distribution}"
