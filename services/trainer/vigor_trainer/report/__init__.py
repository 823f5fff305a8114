"""`report.html`: one offline, interactive page, for one run or several.

`runs` reads a run folder, with `metrics`, `history` and `groups`, and goes on from where it last
stopped. `page` joins their data and the scripts in `web/` into the file, and `live` keeps
that file current while a run trains.
"""

from vigor_trainer.report.runs import write_report

__all__ = ["write_report"]
