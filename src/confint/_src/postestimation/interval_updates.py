"""Recomputation of confidence intervals with other options or another covariance, without refitting."""

from dataclasses import replace
from typing import Any

import numpy as np

from confint._src.base.errors import InvalidInputError, format_value
from confint._src.intervals.base import validate_level
from confint._src.model.inference_table import InferenceTable
from confint._src.model.selection import EstimateSelection


def update_intervals(
    selection: EstimateSelection, level: float | None, method: str | None, simultaneous: bool | None
) -> InferenceTable:
    """Return the table with other interval options. None keeps an option's current value.

    If `simultaneous` is True, the selected estimates are the family.
    """
    if not isinstance(simultaneous, bool | np.bool_ | None):
        raise InvalidInputError(f"simultaneous={format_value(simultaneous)} must be True or False.")
    table = selection.table
    if simultaneous is not None:
        table = replace(table, simultaneous_family=selection.indices if simultaneous else None)
    options = table.interval_options
    if level is not None:
        options = options._replace(level=validate_level(level))
    updated_table = table.with_interval_options(options, method, table.model)
    _ = updated_table.values  # Evaluate eagerly, so that an unattainable level raises here.
    return updated_table


def update_covariance(table: InferenceTable, vcov: Any, cluster: Any, time: Any, lags: Any, df: Any) -> InferenceTable:
    """Return the table of the same fit under another covariance. The arguments are those of `FittedModel.with_vcov`."""
    model = table.require_model("with_vcov()").with_vcov(vcov, cluster, time, lags, df)
    return table.with_interval_options(table.interval_options, None, model)
