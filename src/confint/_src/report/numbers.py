"""Formatting of numbers with as many digits as their uncertainty supports."""

import math

_ERROR_DIGITS = 3  # significant digits of the standard error
_DEFAULT_DIGITS = 5  # significant digits when there is no standard error
_MAX_DIGITS = 15
_SCIENTIFIC_LARGE_EXPONENT = 12  # values from 1e12 up use scientific notation
_SCIENTIFIC_SMALL_EXPONENT = -3  # as do values under 1e-3 that need more than _MAX_FIXED_DECIMALS
_MAX_FIXED_DECIMALS = 8
_MIN_ROUNDED_DF = 100
_INTEGER_DF_TOLERANCE = 1e-6
_MIN_P_VALUE = 0.001


def _get_exponent(value: float) -> int:
    """Return the decimal exponent of `value` after rounding to three significant digits."""
    return int(f"{value:.2e}".partition("e")[2])


def format_to_precision(values: list[float], std_error: float) -> list[str]:
    """Format `values` down to the third significant digit of `std_error`, or to five digits if it is not usable."""
    magnitudes = [abs(value) for value in values if math.isfinite(value) and value]
    leading_exponent = _get_exponent(max(magnitudes, default=1.0))
    if 0 < std_error < math.inf:
        last_exponent = max(_get_exponent(std_error) - _ERROR_DIGITS, leading_exponent - _MAX_DIGITS) + 1
    else:
        last_exponent = leading_exponent - _DEFAULT_DIGITS + 1
    is_tiny = last_exponent < -_MAX_FIXED_DECIMALS and leading_exponent < _SCIENTIFIC_SMALL_EXPONENT
    if leading_exponent >= _SCIENTIFIC_LARGE_EXPONENT or is_tiny:
        return [
            f"{value:.{max(_get_exponent(value) - last_exponent, 2)}e}"
            if math.isfinite(value) and value
            else _format_special_value(value)
            for value in values
        ]
    decimals = max(-last_exponent, 0)
    return [f"{value:z,.{decimals}f}" if math.isfinite(value) else _format_special_value(value) for value in values]


def _format_special_value(value: float) -> str:
    """Format NaN, an infinity or zero."""
    return "NaN" if math.isnan(value) else f"{value:g}"


def format_degrees_of_freedom(df: float) -> str:
    """Format degrees of freedom, with one decimal only if they are small and fractional."""
    if not math.isfinite(df):
        return _format_special_value(df)
    return f"{df:,.0f}" if df >= _MIN_ROUNDED_DF or abs(df - round(df)) < _INTEGER_DF_TOLERANCE else f"{df:.1f}"


def format_p_value(p_value: float) -> str:
    """Format a p-value with three decimals, or as "<0.001"."""
    if math.isnan(p_value):
        return _format_special_value(p_value)
    return f"<{_MIN_P_VALUE}" if p_value < _MIN_P_VALUE else f"{p_value:.3f}"


def format_percentage(level: float) -> str:
    """Format a confidence level as a percentage, such as "95%"."""
    return f"{100 * level:.10g}%"
