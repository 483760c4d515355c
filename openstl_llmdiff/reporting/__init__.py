"""From results to printed tables, and to a page of tables, figures and paired intervals."""

from openstl_llmdiff.reporting.printed import format_result
from openstl_llmdiff.reporting.report import write_report
from openstl_llmdiff.reporting.runs import Run, read_run

__all__ = ["Run", "format_result", "read_run", "write_report"]
