"""The values of the predictors at which a fit is plotted: a grid for one, and a reference value for each other."""

from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, format_value, validate_number
from confint._src.columns.vectors import CategoricalColumn, Column
from confint._src.formula.expressions import get_variable_names
from confint._src.frame.design import DesignInfo

MAX_LEVELS = 60  # of a categorical predictor on the x axis
_GRID_POINT_COUNT = 200


class PredictorGrid(NamedTuple):
    """The x axis of a plot along one predictor.

    Attributes:
        row_positions: The x coordinate of each observation.
        grid_positions: The x coordinates at which to predict.
        level_names: The tick labels of those coordinates, for a categorical axis.
        grid_values: The predictor's values at those coordinates.
    """

    row_positions: FloatArray
    grid_positions: FloatArray
    level_names: list[str] | None
    grid_values: Any


def build_predictor_grid(name: str, column: Column, design: DesignInfo, span: object) -> PredictorGrid:
    """Build a grid over `span` or, if that is None, over the range or the levels of the predictor.

    Args:
        name: The name of the predictor.
        column: Its observed values.
        design: The design of the fit, in which a numeric column may be coded as categorical.
        span: The `span` argument, not yet validated.
    """
    is_coded_as_categorical = any(name in get_variable_names(factor.node) for factor in design.categories)
    if span is not None:
        if isinstance(column, CategoricalColumn) or column.dtype == bool or is_coded_as_categorical:
            raise UnsupportedOptionError(
                f"span= requires a numeric predictor, and {format_value(name)} is categorical."
            )
        return _build_numeric_grid(column.astype(np.float64), np.linspace(*_validate_span(span), _GRID_POINT_COUNT))
    if isinstance(column, CategoricalColumn):
        observed_codes, codes = np.unique(column.codes, return_inverse=True)
        return _build_level_grid(name, column, [column.levels[int(code)] for code in observed_codes], codes)

    positions = column.astype(np.float64)
    minimum = positions.min()
    maximum = positions.max()
    if not ((minimum < positions) & (positions < maximum)).any():  # at most two distinct values
        levels, codes = np.unique(column, return_inverse=True)
        return _build_level_grid(name, column, levels.tolist(), codes)
    grid = np.linspace(minimum, maximum, _GRID_POINT_COUNT)
    if is_coded_as_categorical:  # an unobserved value may have no level
        observed_positions = np.unique(positions)
        grid = np.unique(observed_positions[np.searchsorted(observed_positions, grid)])
    return _build_numeric_grid(positions, grid)


def compute_reference_value(column: Column, weights: FloatArray | None) -> Any:
    """Compute the mode of a categorical column, or a median that is an observed value of a numeric one."""
    if isinstance(column, CategoricalColumn):
        return column.levels[int(np.bincount(column.codes, weights).argmax())]
    median = np.quantile(column.astype(np.float64), 0.5, method="inverted_cdf", weights=weights)
    return column.dtype.type(median).item()


def build_column_like(column: Column, values: list[Any]) -> Any:
    """Convert `values` to a column of new data with the same type as `column`."""
    import pandas as pd

    return pd.Categorical(values) if isinstance(column, CategoricalColumn) else np.array(values, column.dtype)


def format_predictor_value(value: object) -> str:
    """Format a predictor's value for a label, with six significant digits for a float."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _validate_span(span: object) -> tuple[float, float]:
    """Convert the `span` argument to an increasing pair of finite numbers."""
    limits = [validate_number("span", limit) for limit in span] if isinstance(span, tuple | list) else []
    if len(limits) != 2 or limits[0] >= limits[1]:
        raise InvalidInputError(f"span={format_value(span)} must be two finite numbers, the smaller first.")
    return limits[0], limits[1]


def _build_numeric_grid(row_positions: FloatArray, grid: FloatArray) -> PredictorGrid:
    """Build an axis whose coordinates are the predictor's values."""
    return PredictorGrid(row_positions=row_positions, grid_positions=grid, level_names=None, grid_values=grid)


def _build_level_grid(name: str, column: Column, levels: list[Any], codes: Any) -> PredictorGrid:
    """Build an axis with the `levels` at 0, 1, ..., where `codes` index each observation's level."""
    if len(levels) > MAX_LEVELS:
        raise UnsupportedOptionError(
            f"plot(x={format_value(name)}) supports at most {MAX_LEVELS} levels; got {len(levels):,}. Use predict()."
        )
    return PredictorGrid(
        row_positions=codes.astype(np.float64),
        grid_positions=np.arange(len(levels), dtype=np.float64),
        level_names=list(map(format_predictor_value, levels)),
        grid_values=build_column_like(column, levels),
    )
