"""From test results to tables, figures and paired intervals on one page."""

from openstl_llmdiff.reporting.page import write_report
from openstl_llmdiff.reporting.runs import Run, read_run

__all__ = ["Run", "read_run", "write_report"]
