"""Exports a checkpoint to a folder, atomically, for `vigor export` and `vigor eval`."""

import os
import shutil
from pathlib import Path

from vigor_cli.launching import QUIET_LIBRARIES
from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.inputs import check_model
from vigor_trainer.loop.stopping import Stopped, StopRequest
from vigor_trainer.store import files


def export(config: Config, checkpoint: Path, output: Path, *, adapter_only: bool) -> None:
    """The model, with any adapter in `adapter/`; or the adapter alone."""
    # Before `check_model`, which may import the Hub's client: that reads them only once.
    for name, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    check_model(config.model.name)
    from vigor_trainer.export.checkpoint import export_adapter, export_checkpoint

    stop = StopRequest()
    try:
        with stop.listening(), files.drafting(output) as draft, stop.interruptible():
            if adapter_only:
                export_adapter(config, checkpoint, draft)
                return
            export_checkpoint(config, checkpoint, draft)
            if config.agent and config.agent.chat_template:
                shutil.copyfile(config.agent.chat_template, draft / "chat_template.jinja")
            if config.trainer.lora:
                (draft / "adapter").mkdir(exist_ok=True)
                export_adapter(config, checkpoint, draft / "adapter")
    except Stopped:
        raise SystemExit(stop.status) from None
    except Exception:
        if checkpoint.exists():
            raise
        raise VigorError(
            f"the run removed {checkpoint} while it was being read; take a newer one, or raise "
            "checkpoint.keep"
        ) from None
