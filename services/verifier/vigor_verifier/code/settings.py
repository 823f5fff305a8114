"""The verifier's settings for code tasks."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field


class CodeSettings(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    code_workers: int | None = Field(None, ge=1, le=1024)
    """How many programs run at once. Default: as many as --workers."""
    test_set_cache_mb: int = Field(1024, ge=1)
    """Memory for stored test sets. Past it, the least recently used are dropped."""
    scratch_dir: Path | None = None
    """Where programs get their scratch folders. Default: TMPDIR or /tmp, else /dev/shm."""
