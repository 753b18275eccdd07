"""The steps that every estimator shares: validate the options, read the data, solve, and build the result."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from confint._src.base.argument_types import ColumnLike, ColumnSelector
from confint._src.base.arrays import IntArray
from confint._src.base.diagnostics import Diagnostic, record_error
from confint._src.base.errors import BadValueError, InferenceError
from confint._src.blocks.batches import GroupBatch, build_group_batches
from confint._src.blocks.streaming.chunked_source import ChunkedSource
from confint._src.blocks.streaming.schema_scan import build_chunked_model_frame
from confint._src.columns.tables import DataSource
from confint._src.columns.text_patterns import check_inferred_category
from confint._src.columns.vectors import CategoricalColumn
from confint._src.covariance.parser import parse_covariance_spec, resolve_covariance_spec
from confint._src.covariance.specification import CovarianceSpec
from confint._src.formula import expressions
from confint._src.formula.parser import INTERCEPT_ONLY_FORMULA, Factor, Formula
from confint._src.formula.transforms import KNOT_BASED_TRANSFORMS
from confint._src.frame.building import build_model_frame
from confint._src.frame.design import DesignInfo, build_design_info, describe_unused_reference, format_identifier_hint
from confint._src.frame.model_frame import ChunkResponse, FrameSource, ModelFrame
from confint._src.frame.observation_options import ObservationOptions
from confint._src.intervals.base import IntervalOptions
from confint._src.kernels.threads import MIN_PARALLEL_ELEMENTS, serial_blas
from confint._src.losses.base import Loss
from confint._src.model.coefficient_table import GroupBatchFit
from confint._src.model.comparability import find_noncomparable_terms
from confint._src.model.fitted_model import FittedModel, PredictorSpec
from confint._src.model.inference_table import InferenceTable, IntervalFactory, ResultMetadata
from confint._src.solvers.dispatch import can_solve_in_batches, solve_problem
from confint._src.solvers.problem import EstimationProblem, Solver, record_too_few_rows
from confint._src.solvers.solution import ModelSolution


class Submodel(NamedTuple):
    """A loss, and the function that computes the response columns that it reads from one chunk.

    Without a `solver`, the built-in one for the loss is used.
    """

    loss: Loss
    compute_response: ChunkResponse
    solver: Solver | None = None


@dataclass(frozen=True)
class EstimationOptions:
    """The options that all estimators share, validated before any data is read.

    Attributes:
        interval_options: The confidence level, the side and the null value.
        covariance_spec: The covariance specification.
        observation_options: The weights, counts, clusters, groups and time.
        design: The original fit's design, if this is a refit on a resample. A refit emits no diagnostics.
        in_memory_operation_name: The name of the operation that needs all rows in memory, if any.
    """

    interval_options: IntervalOptions
    covariance_spec: CovarianceSpec
    observation_options: ObservationOptions
    design: DesignInfo | None = None
    in_memory_operation_name: str | None = None

    @staticmethod
    def from_arguments(
        *,
        level: float,
        side: str,
        null: float | None,
        vcov: str | None,
        cluster: ColumnSelector | None,
        time: ColumnLike | None,
        lags: int | None,
        df: float | str | None,
        weights: ColumnLike | None,
        counts: ColumnLike | None,
        by: ColumnSelector | None,
    ) -> "EstimationOptions":
        """Validate the shared keyword arguments of an estimator."""
        options = ObservationOptions(weights=weights, counts=counts, cluster=cluster, by=by, time=time)
        interval_options = IntervalOptions.from_arguments(level, side, null)
        covariance_spec = parse_covariance_spec(vcov, *options.dependence_names, lags, df)
        return EstimationOptions(interval_options, covariance_spec, options)

    def require_in_memory(self, operation_name: str) -> "EstimationOptions":
        """Require all rows in memory, for an operation that needs more than sums over blocks."""
        return replace(self, in_memory_operation_name=operation_name)

    def read_model_frame(self, table: DataSource, formula: Formula, outcomes: Iterable[Factor]) -> FrameSource:
        """Build the model frame from the columns that `formula` and `outcomes` use."""
        numeric_names, categorical_names = map(list, formula.columns)
        if formula.first_stage is not None:
            numeric_names = numeric_names + formula.first_stage.columns[0]
            categorical_names = categorical_names + formula.first_stage.columns[1]
        for factor in reversed(list(outcomes)):
            is_categorical = factor.coding and isinstance(factor.node, expressions.VariableNode)
            column_names = categorical_names if is_categorical else numeric_names
            column_names[:0] = expressions.get_variable_names(factor.node)
        numeric_names = list(dict.fromkeys(numeric_names))
        categorical_names = list(dict.fromkeys(categorical_names))
        frame = self._read_columns(table, formula, numeric_names, categorical_names)

        first_stage_factors = [] if formula.first_stage is None else formula.first_stage.factors
        for factor in (*formula.factors, *first_stage_factors):
            if factor.coding is None and isinstance(factor.node, expressions.VariableNode):
                column = frame.schema.columns[factor.node.name]
                if isinstance(column, CategoricalColumn) and column.is_inferred:
                    check_inferred_category(factor.node.name, column.levels)
        return frame

    def _read_columns(
        self, table: DataSource, formula: Formula, numeric_names: list[str], categorical_names: list[str]
    ) -> FrameSource:
        """Read the named columns, in chunks if the source and the model allow it."""
        if not isinstance(table, ChunkedSource):
            return build_model_frame(
                table, numeric_names, categorical_names, self.observation_options, terms=formula.untransformed_columns
            )
        knot_transforms = (
            f"{node.text}, for its knots," for node in formula.stateful_transforms if node.kind in KNOT_BASED_TRANSFORMS
        )
        model_feature = None
        if formula.first_stage:
            model_feature = "iv()"
        elif formula.absorbed_factors:
            model_feature = "Absorbing factors"
        in_memory_operation = self.in_memory_operation_name or model_feature or next(knot_transforms, None)
        return build_chunked_model_frame(
            table,
            numeric_names,
            categorical_names,
            self.observation_options,
            formula.untransformed_columns,
            in_memory_operation,
        )

    def run_estimation(
        self, estimate: Callable[["EstimationOptions", FrameSource], InferenceTable], frame: FrameSource
    ) -> InferenceTable:
        """Call `estimate` on `frame` and emit the diagnostics. The result retains `estimate` to refit resamples."""

        def refit(resample: ModelFrame, design: DesignInfo, spec: CovarianceSpec) -> InferenceTable:
            """Repeat the estimation on `resample` with the original design."""
            refit_options = replace(
                self, design=design, covariance_spec=spec, interval_options=self.interval_options._replace(null=None)
            )
            return estimate(refit_options, resample)

        # After each matrix product, the BLAS threads would busy-wait on the cores that the kernels' threads need.
        is_large = frame.row_count * frame.schema.expanded_column_count > MIN_PARALLEL_ELEMENTS
        with serial_blas() if is_large else nullcontext():
            return replace(estimate(self, frame), refit=refit).emit_diagnostics()

    def fit_submodels(
        self,
        formula: Formula,
        frame: FrameSource,
        *submodels: Submodel,
        names: list[str] | None = None,
        prefit_failures: Mapping[int, Diagnostic] = {},
        predictors: PredictorSpec | None = None,
    ) -> FittedModel:
        """Solve each submodel in each group.

        Args:
            formula: The model formula.
            frame: The model frame.
            *submodels: The losses and their responses. Submodel s of S in group g has the result index g * S + s.
            names: The term names, if they are not those of the formula.
            prefit_failures: The failure message of each group that is known to have no estimate. These are not solved.
            predictors: The specification of the model's predictors, which is stored in the result.

        Raises:
            InferenceError: If no batch of groups can be fitted. Its subclass is that of the first group's error.
        """
        observation_counts = frame.count_observations()
        cached_submodels = [
            submodel._replace(compute_response=frame.cache_chunk_function(submodel.compute_response))
            for submodel in submodels
        ]
        first_loss = submodels[0].loss
        spec = resolve_covariance_spec(self.covariance_spec, first_loss)
        min_residual_df = first_loss.response_model.min_classical_residual_df if spec.estimator.is_model_based else 1

        def solve_batch(batch: GroupBatch, submodel: Submodel, result_indices: IntArray) -> GroupBatchFit:
            """Solve one submodel in a batch of groups that share a design."""
            design = self.design or build_design_info(formula, batch.frame)
            max_count = observation_counts[batch.group_indices].max()
            coefficient_count = len(names or design.names)
            if max_count < coefficient_count + min_residual_df and formula is not INTERCEPT_ONLY_FORMULA:
                hint = f".{format_identifier_hint(design)}"
                raise record_too_few_rows(max_count, coefficient_count, submodel.loss, hint).build_error()
            rows = batch.build_design_matrix(design, submodel.compute_response)
            batch_failures = {}
            if prefit_failures:
                batch_failures = {
                    index: prefit_failures[group]
                    for index, group in enumerate(batch.group_indices.tolist())
                    if group in prefit_failures
                }
            solution = solve_problem(
                EstimationProblem(rows, submodel.loss, batch_failures, min_residual_df, submodel.solver)
            )
            _fail_replaced_references(design, solution)
            return GroupBatchFit(result_indices, design, solution, names or design.names)

        batch_fits = []
        failures: dict[int, Diagnostic] = {}
        batching_formula = formula if self.design is None else INTERCEPT_ONLY_FORMULA
        for batch in build_group_batches(batching_formula, frame, together=can_solve_in_batches(first_loss)):
            for submodel_index, submodel in enumerate(cached_submodels):
                result_indices = batch.group_indices * len(submodels) + submodel_index
                try:
                    batch_fits.append(solve_batch(batch, submodel, result_indices))
                except BadValueError:
                    raise
                except InferenceError as error:
                    failures |= dict.fromkeys(result_indices.tolist(), record_error(error))
        if not batch_fits:
            raise failures[0].build_error()
        return FittedModel(
            frame=frame,
            batches=batch_fits,
            failures=failures,
            n=observation_counts.repeat(len(submodels)),
            covariance_spec=spec,
            dependence=frame.sampling_units,
            is_weighted=frame.schema.weights is not None,
            submodel_count=len(submodels),
            predictors=predictors,
        )

    def build_table(
        self,
        title: str,
        model: FittedModel,
        interval_factory: IntervalFactory,
        *,
        method: str | None = None,
        q: list[float] | None = None,
    ) -> InferenceTable:
        """Build the inference table. If `q` is given, the submodels are those quantiles and are labelled as groups."""
        frame = model.frame
        assert frame is not None
        group_labels = frame.group_labels
        if q is not None:
            group_labels = {
                f"by_{name}" if name == "q" else name: [label for label in labels for _ in q]
                for name, labels in group_labels.items()
            }
            group_labels["q"] = q * (len(model.n) // len(q))
        designs = dict.fromkeys(batch_fit.design for batch_fit in model.batches)
        noncomparable_terms = find_noncomparable_terms(designs) if frame.schema.groups else {}
        metadata = ResultMetadata(
            title,
            frame.source.frame_library,
            frame.dropped_counts,
            group_labels,
            noncomparable_terms=noncomparable_terms,
        )
        coefficient_table = model.coefficient_table
        return InferenceTable(
            metadata=metadata,
            interval_options=self.interval_options,
            interval_result=interval_factory(model, method),
            terms=coefficient_table.terms,
            group_indices=coefficient_table.group_indices,
            n=coefficient_table.n,
            covariance_source=model.compute_unscaled_covariance,
            model=model,
            interval_factory=interval_factory,
            method=method,
            submodel_count=model.submodel_count,
            is_quiet=self.design is not None,
        )


def _fail_replaced_references(design: DesignInfo, solution: ModelSolution) -> None:
    """Fail the groups in which collinearity makes another level the reference of an interaction with `Treatment()`.

    That happens when one null-space vector of the model matrix involves every level of a category.
    """
    aliases = solution.preconditioner.aliases
    if aliases is None:
        return
    for factor, product, level_columns in design.find_interacted_categories():
        has_level = [aliases[:, :, columns].any(axis=2) for columns in level_columns]
        for group_index in np.flatnonzero(np.all(has_level, axis=0).any(axis=1)).tolist():
            solution.failures[group_index] = describe_unused_reference(factor, product)
