"""The pool's part of the allocator's settings."""

from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator

from vigor_service.settings import Repeated, ServerSettings


def engine_url(text: str) -> str:
    """One spelling for each engine. Takes the `/v1` that OpenAI-style base URLs end with."""
    try:
        parts = urlsplit(text.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.fragment or not text.isprintable():
        raise ValueError(f"{text[:200]!r} is not a URL such as http://127.0.0.1:8000")
    if "@" in parts.netloc:
        raise ValueError("an engine's URL cannot hold credentials; use --engine-api-key")
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


class PoolSettings(ServerSettings):
    engine: Repeated = Field(default_factory=list)
    """The URL of a vLLM, SGLang or built-in engine. Repeat it for each."""
    engine_dns: Repeated = Field(default_factory=list)
    """A URL whose host resolves to an address for each engine, as a headless Service does."""
    engine_api_key: SecretStr | None = None
    """Sent to engines as a bearer token. Without it, one that answers 401 gets the API key."""
    engine_concurrency: int = Field(512, ge=1)
    """The most requests that this replica keeps open on each engine."""
    engine_health_timeout_s: float = Field(15, gt=0)
    """An engine that is silent for this long is taken out, and its requests go elsewhere."""
    engine_request_timeout_s: float = Field(3600, gt=0)
    """A generation that takes longer is given up and tried again."""
    engine_load_timeout_s: float = Field(900, gt=0)
    """How long an engine may take over one step of a policy update."""
    lease_s: float = Field(5, ge=0.1)
    """How long a replica may be silent before another takes over its batches and updates."""
    vocab_size: int | None = Field(None, ge=1)
    """Token ids from here up are refused. Needed where the model's config.json is out of reach."""

    @field_validator("engine", "engine_dns")
    @classmethod
    def _are_urls(cls, urls: list[str]) -> list[str]:
        return [engine_url(url) for url in urls]
