"""What one row of a dataset is read into."""

from dataclasses import dataclass, field
from typing import Any

from vigor_proto.tasks import VerifiedTask
from vigor_trainer.data.family import DatasetFamily
from vigor_trainer.data.messages import Messages
from vigor_trainer.data.rows import Cells, UnusableRow, structured
from vigor_trainer.data.sampled_rows import OriginalRow


@dataclass(slots=True)
class DatasetProblem:
    prompt: str | Messages
    """A string is used as it is, and messages get the chat template. Empty if the row has none."""
    task: VerifiedTask
    family: DatasetFamily
    cells: Cells
    """With the user's mapping applied."""
    remarks: list[str] = field(default_factory=list)
    """What the user should know of a row that is kept."""
    originals: tuple[Cells, ...] = ()
    """The row under its names as written, under their plain forms, and as mapped."""
    original: OriginalRow = field(init=False, repr=False, compare=False)
    """The row that `SourceReader` read it from, and the settings that it used."""

    def row(self) -> dict[str, Any]:
        """What a reward function gets as `data`."""
        return {name: cell for cells in self.originals for name, cell in cells.items()}

    def solutions(self) -> list[str]:
        """The row's reference solutions; for code, those in the task's language."""
        try:
            found = self.family.solution(self.cells)
            if isinstance(found, str) and found.startswith(('["', "['")):
                found = structured(found)
        except (UnusableRow, KeyError, TypeError):
            return []
        texts = found if isinstance(found, list) else [found]
        texts = [text for text in texts if isinstance(text, str) and text.strip()]
        if self.task.type != "code":
            return texts
        return [text for text in texts if ("#include" in text) == (self.task.language == "cpp")]
