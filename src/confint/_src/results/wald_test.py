"""`Test`: the result of a joint Wald test."""

from dataclasses import dataclass

from confint._src.report.grid import FormattedTable, format_wald_test_report
from confint._src.report.records import WaldTestReport
from confint._src.results.rendering import DisplayMixin


@dataclass(frozen=True, repr=False)
class Test(WaldTestReport, DisplayMixin):
    """A Wald test in F form.

    Attributes:
        hypotheses: The hypotheses as they were passed.
        statistic: The F statistic.
        restrictions: The numerator degrees of freedom: the number of independent restrictions.
        df: The denominator degrees of freedom.
        p_value: The p-value.
        method: A description of the test and its standard errors.
        notes: Diagnostic messages.
    """

    __test__ = False  # prevents collection by pytest

    def _format_table(self, max_rows: int | None = None, /) -> FormattedTable:
        """Format the test as a table with one row."""
        return format_wald_test_report(self)
