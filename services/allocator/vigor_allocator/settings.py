"""The allocator's flags."""

from typing import Annotated, Any

from pydantic import Field, HttpUrl, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings

from vigor_allocator.pool.settings import PoolSettings
from vigor_service.settings import Repeated


class _Negations(BaseSettings):
    model_config = PoolSettings.model_config

    no_lookahead: bool = False


class Settings(PoolSettings):
    port: int = Field(8700, ge=0, le=65535)
    """The port to bind. With 0 the system picks one, and the log names it."""
    verifier: Repeated = Field(default_factory=list)
    """The URL of a verifier. Repeat it for each."""
    verifier_concurrency: int = Field(64, ge=1)
    """The most calls that this replica keeps open, for each verifier."""
    verifier_timeout_s: float = Field(1800, gt=0)
    """How long one call may take on a verifier that still answers its health checks."""
    redis: SecretStr | None = None
    """A URL such as redis://host:6379/0, or redis+sentinel://host:26379,other:26379/NAME. Without
    it the journal is in this process's memory."""
    namespace: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")] = "default"
    """Replicas with the same Redis and namespace share their batches, engines and policy."""
    lookahead: bool = True
    """Start the rollouts that later rounds will very likely need, while stragglers finish."""
    episode_lease_s: float = Field(15, ge=3)
    """After this long without word from an agents service, its episodes start again elsewhere."""
    retention_s: float = Field(3600, gt=0, le=365 * 24 * 3600)
    """How long an ended batch or an unused test set is kept."""
    max_open_batches: int = Field(256, ge=1)
    """The most batches that the namespace has queued or running."""
    max_journal_mb: int = Field(4096, ge=1, le=2**30)
    """The most that the namespace's batches and test sets may hold."""
    max_streams: int = Field(1024, ge=1)
    """The most group streams that this replica serves at once."""

    @model_validator(mode="before")
    @classmethod
    def _read_negations(cls, given: dict[str, Any]) -> dict[str, Any]:
        """`--no-lookahead` has a variable too, though it is no field."""
        return {"lookahead": False} | given if _Negations().no_lookahead else given

    @field_validator("verifier")
    @classmethod
    def _are_verifier_urls(cls, urls: list[str]) -> list[str]:
        if any(HttpUrl(url).username for url in urls):
            raise ValueError("a verifier's URL cannot hold credentials; it is sent the API key")
        return list(dict.fromkeys(url.rstrip("/") for url in urls))
