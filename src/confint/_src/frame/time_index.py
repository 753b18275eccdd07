"""The `time=` variable: its ordered periods, the number of steps between them, and its partition into blocks."""

import datetime
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.errors import (
    InvalidInputError,
    format_list,
    format_value,
)
from confint._src.base.lazy import cached_property
from confint._src.columns.groups import factorize_codes, factorize_pairs, select_indexed_rows
from confint._src.columns.vectors import as_list, is_library_instance

MIN_TIME_BLOCK_COUNT = 8
_REFERENCE_PERIOD_COUNT = 200  # the series length above which the block count grows
_BLOCK_COUNT_EXPONENT = 2 / 3

_SINGLE_STEP_GAP_LIMIT = 1.5  # a gap below this multiple of a step counts as one step
_MAX_STEP_ROUNDING_ERROR = 0.15
_MAX_STEPS_PER_GAP = 1e6
_INTEGER_TIME_LIMIT = 2**62  # below this magnitude, differences fit in int64
_GCD_PRECHECK_COUNT = 1000

_MICROSECONDS_PER_SECOND = 1e6
_MICROSECONDS_PER_DAY = 86_400 * 10**6
_DAYS_PER_WEEK = 7
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and weeks start on Monday
_MIN_MONTHLY_GAP_DAYS = 28
_MIN_WEEKLY_GAP_DAYS = 6
_MIN_YEAR = 1800
_MAX_YEAR = 2200
_DATE_FORMATS = [
    "ISO8601",
    *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%m/%Y"),
    *("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %Y", "%B %Y", "%b-%Y"),
    *("%d%b%Y", "%Y %b", "%Y:%m"),
]


class PeriodSpacing(NamedTuple):
    """The periods on a regular grid.

    Attributes:
        steps: The number of steps from the first period to each period.
        unit: The description of one step, such as "3 months".
    """

    steps: FloatArray
    unit: str


def compute_median_gap(steps: FloatArray) -> float:
    """Compute the median gap between consecutive periods, in steps."""
    # Gaps are positive integers, so a mean below 1.5 implies that most of them are 1.
    if steps[-1] - steps[0] < _SINGLE_STEP_GAP_LIMIT * (len(steps) - 1):
        return 1.0
    return float(np.median(np.diff(steps)))


@dataclass(frozen=True, eq=False)
class TimeIndex:
    """An encoded time variable.

    Attributes:
        periods: The period index of each row, in chronological order; −1 where the time is missing.
        times: The time of each period, as a number or a datetime64.
        name: The name of the variable.
    """

    periods: IntArray
    times: NumericArray
    name: str

    @staticmethod
    def from_categorical(codes: IntArray, levels: Any, name: str) -> "TimeIndex":
        """Build the time index of a categorical encoding, sorting its levels chronologically and merging equal ones."""
        times = _convert_to_times(levels, name)
        if (times[1:] > times[:-1]).all():
            return TimeIndex(codes, times, name)
        times, period_by_level = np.unique(times, return_inverse=True)
        return TimeIndex(np.append(period_by_level, -1).astype(np.int32)[codes], times, name)

    @staticmethod
    def from_period_indices(periods: IntArray) -> "TimeIndex":
        """Build a time index whose times are the period indices themselves."""
        return TimeIndex(periods, np.arange(periods.max() + 1), "time")

    @cached_property
    def spacing(self) -> PeriodSpacing:
        """The positions of the periods on a regular grid, in whose steps lags are counted."""
        if len(self.times) < 2:
            return PeriodSpacing(np.zeros(len(self.times)), "step")
        if self.times.dtype.kind == "M":
            return _infer_calendar_spacing(self.times)
        return _infer_numeric_spacing(self.times, self.name)

    def assign_blocks(self, index: IntArray | None, groups: IntArray | None) -> IntArray:
        """Assign each indexed row to a block of consecutive periods. Groups share no block.

        A group with T periods gets min(T, max(8, round(8 (T / 200)^(2/3)))) blocks of nearly equal length.
        """
        row_periods = select_indexed_rows(self.periods, index)
        if groups is None:
            codes, unique_periods = factorize_codes(row_periods)
            period_counts = np.array([len(unique_periods)])
        else:
            codes, group_indices, _ = factorize_pairs(groups, row_periods)
            period_counts = np.bincount(group_indices)
        growth = (period_counts / _REFERENCE_PERIOD_COUNT) ** _BLOCK_COUNT_EXPONENT
        block_counts = np.maximum(np.round(MIN_TIME_BLOCK_COUNT * growth), MIN_TIME_BLOCK_COUNT)
        block_counts = np.minimum(block_counts.astype(np.int64), period_counts)

        # Of a group's B blocks, block j covers the periods from ceil(j T / B) to ceil((j + 1) T / B), exclusive.
        first_blocks = block_counts.cumsum() - block_counts
        rank_in_group = np.arange(block_counts.sum()) - first_blocks.repeat(block_counts)
        numerators = period_counts.repeat(block_counts)
        denominators = block_counts.repeat(block_counts)
        starts = -(-rank_in_group * numerators // denominators)
        stops = -(-(rank_in_group + 1) * numerators // denominators)
        return np.arange(len(rank_in_group), dtype=np.int32).repeat(stops - starts).take(codes)

    def assign_disjoint_intervals(self, index: IntArray | None, groups: IntArray) -> IntArray:
        """Assign each indexed row to a time interval, splitting wherever no group has periods on both sides."""
        row_periods = select_indexed_rows(self.periods, index)
        last_period_by_group = np.zeros(groups.max() + 1, self.periods.dtype)
        np.maximum.at(last_period_by_group, groups, row_periods)
        period_indices = np.arange(len(self.times), dtype=last_period_by_group.dtype)
        last_linked_periods = period_indices.copy()
        np.maximum.at(last_linked_periods, row_periods, last_period_by_group[groups])
        is_interval_end = np.maximum.accumulate(last_linked_periods) == period_indices
        return factorize_codes((is_interval_end.cumsum() - is_interval_end)[row_periods])[0]


def _convert_to_times(array: Any, name: str) -> NumericArray:
    """Convert the levels of a time variable, from any library, to numbers or to datetime64[us]."""
    time_zone = getattr(array.dtype, "time_zone" if is_library_instance(array, "polars", "Series") else "tz", None)
    if time_zone is not None and is_library_instance(array, "pandas", "DatetimeIndex"):
        return _convert_timestamps(array)
    values = np.asarray(array) if time_zone is None and "128" not in str(array.dtype) else np.zeros(0, object)
    if values.dtype.kind == "M":
        return values.astype("M8[us]")

    levels = []
    if values.dtype.kind in "if":
        values = values.astype(np.int64 if values.dtype.kind == "i" else np.float64, copy=False)
    else:
        levels = as_list(array)
        if not levels or isinstance(levels[0], int | float):
            values = np.array(levels)
        elif isinstance(levels[0], Decimal):
            values = np.array(levels, np.float64)
    if values.dtype.kind in "if":
        if not np.isfinite(values).all():
            raise InvalidInputError(
                f"time={format_value(name)} contains an infinite value. Correct it, or replace it with a missing value."
            )
        return _parse_numeric_dates(values)

    import pandas as pd

    if all(isinstance(level, str) for level in levels):
        return _parse_time_strings(levels, name)
    if isinstance(levels[0], pd.Period):
        return np.asarray(pd.PeriodIndex(levels).to_timestamp(), "M8[us]")
    if isinstance(levels[0], datetime.timedelta):
        return np.asarray(pd.to_timedelta(levels).as_unit("us").asi8)
    if isinstance(levels[0], datetime.date):
        return _convert_timestamps(pd.DatetimeIndex(levels))
    raise InvalidInputError(f"time={format_value(name)} must contain numbers or dates; got {format_list(levels, 3)}.")


def _convert_timestamps(timestamps: Any) -> NumericArray:
    """Convert a DatetimeIndex to datetime64[us]: in local time if all values are midnights, and else in UTC.

    Local time keeps calendar days evenly spaced across daylight saving transitions.
    """
    local_times = timestamps.tz_localize(None)
    use_local_time = timestamps.tz is None or (local_times == local_times.normalize()).all()
    return np.asarray(local_times if use_local_time else timestamps.tz_convert(None), "M8[us]")


def _parse_numeric_dates(values: NumericArray) -> NumericArray:
    """Convert numbers such as 202312 and 20231231 to dates if all are valid dates, and else return them unchanged."""
    if not len(values):
        return values
    for year_multiplier, date_format in ((100, "%Y%m"), (10_000, "%Y%m%d")):
        is_in_range = _MIN_YEAR * year_multiplier < values.min() <= values.max() < _MAX_YEAR * year_multiplier
        if is_in_range and (values % 1 == 0).all():
            import pandas as pd

            dates = pd.to_datetime(values.astype(np.int64).astype(str), format=date_format, errors="coerce")
            return values if dates.isna().any() else np.asarray(dates, "M8[us]")
    return values


def _parse_time_strings(texts: list[str], name: str) -> NumericArray:
    """Parse strings as numbers, or as dates that all have one unambiguous format."""
    import pandas as pd

    if all(re.fullmatch(r"[-+]?\d+(\.\d*)?", text) for text in texts):
        return _parse_numeric_dates(np.array(texts, np.float64))
    midnight_matches = [re.fullmatch(r"(.*)[ T]00:00(:00(\.0+)?)?([-+]\d\d:?\d\d|Z)", text) for text in texts]
    if all(midnight_matches):  # these are calendar days, whatever their UTC offsets
        texts = [match[1] for match in midnight_matches if match]
    texts = [re.sub(r"(?i)^(q\d)[- ](\d{4})$", r"\2\1", text) for text in texts]
    period_matches = [re.fullmatch(r"(?i)(\d{4})[- ]?([qm])(\d\d?)", text) for text in texts]
    if all(period_matches):  # quarters such as 2024Q3, or months such as 2024M07
        texts = [_format_first_month(*match.groups()) for match in period_matches if match]

    attempts = (pd.to_datetime(texts, format=date_format, errors="coerce", utc=True) for date_format in _DATE_FORMATS)
    candidates = [np.asarray(dates.tz_convert(None), "M8[us]") for dates in attempts if not dates.isna().any()]
    if not candidates:
        raise InvalidInputError(
            f"time={format_value(name)} contains text ({format_list(texts, 3)}) that is not all dates in one format, "
            "so its order is unknown. Write dates as 2024-03-31, or number the periods."
        )
    if any(not np.array_equal(candidates[0], candidate) for candidate in candidates):
        raise InvalidInputError(
            f"time={format_value(name)} contains dates ({format_list(texts, 3)}) that could have the day or the month "
            "first. Write them as 2024-03-31."
        )
    return candidates[0]


def _format_first_month(year: str, frequency: str, number: str) -> str:
    """Format the first month of a quarter (frequency Q) or a month (frequency M) as YYYY-MM."""
    month = 3 * int(number) - 2 if frequency in "qQ" else int(number)
    return f"{year}-{month:02}"


def _divide_by_common_step(times: IntArray) -> tuple[FloatArray, int]:
    """Return each time's distance from the first in steps, and the step size, which is the GCD of the distances."""
    step_size = int(np.gcd.reduce(times[:_GCD_PRECHECK_COUNT] - times[0]))
    if step_size > 1:
        step_size = int(np.gcd.reduce(times - times[0]))
    steps = np.subtract(times, times[0], out=np.empty(len(times)))
    return np.divide(steps, step_size, out=steps), step_size


def _infer_numeric_spacing(times: NumericArray, name: str) -> PeriodSpacing:
    """Find the largest step of which every gap is a multiple. For non-integer times, that holds approximately."""
    is_integer = times.dtype.kind == "i" or (np.floor(times) == times).all()
    if is_integer and -_INTEGER_TIME_LIMIT < times[0] < times[-1] < _INTEGER_TIME_LIMIT:
        steps, integer_step_size = _divide_by_common_step(times.astype(np.int64, copy=False))
        return PeriodSpacing(steps, f"{integer_step_size:,}")

    gaps = np.diff(times)
    steps_per_gap = np.round(gaps / np.mean(gaps[gaps < _SINGLE_STEP_GAP_LIMIT * gaps.min()]))
    step_size = gaps.sum() / steps_per_gap.sum()
    rounding_error = np.abs(gaps / step_size - steps_per_gap).max()
    if rounding_error > _MAX_STEP_ROUNDING_ERROR or steps_per_gap.max() > _MAX_STEPS_PER_GAP:
        raise InvalidInputError(
            f"time={format_value(name)} is not evenly spaced ({format_list(times.tolist(), 4)}), so the length of a "
            "lag is undefined. Number the periods, or use the default vcov, which requires only their order."
        )
    return PeriodSpacing(np.r_[0.0, steps_per_gap.cumsum()], f"{step_size:.3g}")


def _infer_calendar_spacing(times: NumericArray) -> PeriodSpacing:
    """Find the step of datetime64[us] times.

    The unit is months or weeks if none contains two periods, seconds if some day contains two periods, weekdays if
    no period is on a weekend, and days otherwise.
    """
    dates = times.astype("M8[D]")
    days = dates.astype(np.int64)
    median_gap_days = np.median(np.diff(times.astype(np.int64))) / _MICROSECONDS_PER_DAY
    months = dates.astype("M8[M]").astype(np.int64)
    weeks = (days + _EPOCH_WEEKDAY) // _DAYS_PER_WEEK
    has_monthly_gaps = median_gap_days >= _MIN_MONTHLY_GAP_DAYS
    if has_monthly_gaps and np.diff(months).all() and np.gcd.reduce(np.diff(days)) % _DAYS_PER_WEEK:
        ordinals = months
        unit = "month"
    elif median_gap_days >= _MIN_WEEKLY_GAP_DAYS and np.diff(weeks).all():
        is_monthly = has_monthly_gaps and np.ptp(np.diff(months)) == 0
        ordinals = months if is_monthly else weeks
        unit = "month" if is_monthly else "week"
    elif not np.diff(days).all():
        steps, step_size = _divide_by_common_step(times.astype(np.int64))
        return PeriodSpacing(steps, f"{step_size / _MICROSECONDS_PER_SECOND:g} seconds")
    elif np.is_busday(dates).all():
        ordinals = np.busday_count(dates[0], dates)
        unit = "weekday"
    else:
        ordinals = days
        unit = "day"
    steps, step_size = _divide_by_common_step(ordinals)
    return PeriodSpacing(steps, f"{step_size} {unit}s" if step_size > 1 else f"{step_size} {unit}")
