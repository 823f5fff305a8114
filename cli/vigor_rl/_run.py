"""What `train` returns."""

import os
from pathlib import Path
from typing import Any


class Run:
    """A run folder, as it was when this was made. `Run(folder)` opens any run, finished or not."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        # Imported late, so that `import vigor_rl` is quick and needs no extra.
        from vigor_proto import VigorError
        from vigor_trainer.store.folder import RunFolder

        self._folder = RunFolder(Path(folder).expanduser().absolute())
        if not self._folder.record():
            raise VigorError(f"{self.dir} is not a run folder, since it has no run.json")
        self._metrics = self._folder.metrics.read()

    @property
    def dir(self) -> Path:
        return self._folder.path

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`. With held-out rows, step 0 has the scores at the start."""
        return self._metrics

    @property
    def model_dir(self) -> Path:
        """The trained model and its tokenizer, which are written when the run finishes."""
        return self._folder.model

    @property
    def adapter_dir(self) -> Path | None:
        """With LoRA, the trained adapter alone."""
        return self._folder.adapter if self._folder.adapter.is_dir() else None

    @property
    def report(self) -> Path:
        return self._folder.report

    def __repr__(self) -> str:
        return f"vigor_rl.Run({str(self.dir)!r})"
