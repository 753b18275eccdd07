"""Resolution of the options of `predict` against the defaults of the fit."""

from confint._src.base.argument_types import ColumnLike
from confint._src.intervals.base import IntervalOptions
from confint._src.model.inference_table import InferenceTable
from confint._src.model.selection import EstimateSelection
from confint._src.postestimation.prediction import build_prediction_table


def predict_new_rows(
    selection: EstimateSelection,
    new_data: object,
    interval: str,
    *,
    method: str | None = None,
    level: float | None = None,
    side: str | None = None,
    offset: ColumnLike | None = None,
    exposure: ColumnLike | None = None,
) -> InferenceTable:
    """Predict from the selected group, or from each row's group. An option that is None takes the fit's value."""
    defaults = selection.table.interval_options
    options = IntervalOptions.from_arguments(
        defaults.level if level is None else level, defaults.side if side is None else side, None
    )
    offsets = {name: value for name, value in (("offset", offset), ("exposure", exposure)) if value is not None}
    return build_prediction_table(selection.table, selection.group_index, new_data, interval, method, options, offsets)
