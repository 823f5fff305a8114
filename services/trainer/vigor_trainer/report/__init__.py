"""`report.html`: one self-contained page, with no script, for one run or several."""

from vigor_trainer.report.page import write_report

__all__ = ["write_report"]
