"""Settings that every server has. Each field is a `--flag` and a `VIGOR_*` variable."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict


def _split(value: Any) -> Any:
    return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value


Repeated = Annotated[list[str], NoDecode, BeforeValidator(_split)]
"""A flag that repeats. Its variable separates the values by commas or spaces."""


class ServerSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="VIGOR_", env_ignore_empty=True, use_attribute_docstrings=True
    )

    host: str = "127.0.0.1"
    """The address to bind."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to bind. With 0 the system picks one, and the log names it."""
    api_key: SecretStr | None = None
    """Required as a bearer token on every route but the probes, metrics and docs."""
    allow_anonymous: bool = False
    """Bind a public address without an API key."""
    max_body_mb: int = Field(256, ge=1)
    """The largest request body."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe level that is logged."""
