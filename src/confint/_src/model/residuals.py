"""The values that a fit has for each row of its data: residuals, and membership in the estimation sample."""

from dataclasses import replace

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.errors import UnsupportedOptionError
from confint._src.model.fit_statistics import GroupFit
from confint._src.model.regression_function import build_regression_function
from confint._src.model.selection import EstimateSelection


def load_rows(selection: EstimateSelection, operation_name: str) -> EstimateSelection:
    """Return the same selection, of a table whose model has every row in memory."""
    model = selection.table.require_model(operation_name)
    in_memory_model = model.load_into_memory(operation_name)
    if in_memory_model is model:
        return selection
    return selection._replace(table=replace(selection.table, model=in_memory_model))


def _load_ordered_rows(selection: EstimateSelection, operation_name: str, subject: str) -> EstimateSelection:
    """Call `load_rows`, after checking that the source has a fixed row order, as `subject` requires."""
    frame = selection.table.require_model(operation_name).require_frame(operation_name)
    frame.source.require_fixed_row_order(subject)
    return load_rows(selection, operation_name)


def compute_ordered_residuals(selection: EstimateSelection) -> FloatArray:
    """Compute the response residuals in the order of the data source, which must be fixed."""
    return compute_residuals(_load_ordered_rows(selection, "residuals()", "A residual"))


def build_ordered_sample_mask(selection: EstimateSelection) -> BoolArray:
    """Build the mask of the estimation sample in the order of the data source, which must be fixed."""
    return build_sample_mask(_load_ordered_rows(selection, "used", "The mask fit.used"))


def compute_residuals(selection: EstimateSelection) -> FloatArray:
    """Compute y minus its fitted value for each row used, from a model whose rows are in memory.

    The residual is NaN in a group whose fit failed, and 0 in a row that was excluded for separation.

    Raises:
        UnsupportedOptionError: If the model is not a regression.
    """
    model = selection.table.require_model("residuals()")
    if model.predictors is None:
        raise UnsupportedOptionError("residuals() requires a regression, and this fit has no response variable.")
    frame = model.require_rows("residuals()")
    covers_all_groups = selection.group_index is None and model.submodel_count == 1
    if covers_all_groups:
        solutions = [batch.solution for batch in model.batches]
    else:
        solutions = [GroupFit.from_selection(selection, "residuals()").select_solution()]
    residuals = np.zeros(frame.size)
    for solution in solutions:
        residuals += build_regression_function(solution).compute_residuals()
    if covers_all_groups and frame.groups is not None:
        is_failed = np.isin(frame.groups.codes, list(selection.table.interval_result.failures))
        residuals[frame.expand_to_all_rows(is_failed, frame.row_indices)] = np.nan
    return residuals[build_sample_mask(selection)]


def build_sample_mask(selection: EstimateSelection) -> BoolArray:
    """Build the mask of the rows that the selected group or all groups use, from a model whose rows are in memory."""
    model = selection.table.require_model("used")
    frame = model.require_rows("used")
    if frame.groups is None or selection.group_index is None:
        is_selected = np.ones(frame.size if frame.row_indices is None else len(frame.row_indices), bool)
    else:
        is_selected = frame.groups.codes == selection.group_index // model.submodel_count
    return frame.expand_to_all_rows(is_selected, frame.row_indices)
