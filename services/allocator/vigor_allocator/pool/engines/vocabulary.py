"""Neither vLLM nor SGLang reports its vocabulary size, so it comes from the model's config."""

import contextlib
import json
import os
from pathlib import Path

_MAX_CONFIG_BYTES = 2**24


def configured_vocab_size(*models: str | None) -> int | None:
    """From the first of these folders or hub names whose config.json is on this machine."""
    for model in filter(None, models):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            file = _folder(model) / "config.json"
            if file.is_file() and file.stat().st_size < _MAX_CONFIG_BYTES:
                config = json.loads(file.read_bytes())
                size = (config.get("text_config") or config)["vocab_size"]
                if isinstance(size, int) and size > 0:
                    return size
    return None


def _folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    home = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface").expanduser()
    cache = Path(os.environ.get("HF_HUB_CACHE") or home / "hub")
    repository = cache / f"models--{model.replace('/', '--')}"
    return repository / "snapshots" / (repository / "refs/main").read_text().strip()
