"""The verifier's settings for the judge."""

import json
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    model_validator,
)


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class JudgeSettings(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    judge_url: HttpUrl | None = None
    """The OpenAI-compatible server that scores rubrics, such as http://127.0.0.1:8000/v1."""
    judge_model: str | None = None
    """The model's name on that server."""
    judge_api_key: SecretStr | None = None
    """Sent to it as a bearer token. Prefer the variable, since anyone can read a command line."""
    judge_concurrency: int = Field(256, ge=1, le=4096)
    """The most calls to it at once."""
    judge_timeout_s: float = Field(300, gt=0)
    """How long one call may take. Past it, the call is made again."""
    judge_options: Annotated[dict[str, Any], BeforeValidator(_parsed)] = {}
    """A JSON object of more fields for each request, such as max_tokens. A null removes one."""

    @model_validator(mode="after")
    def _names_a_whole_judge(self) -> Self:
        if bool(self.judge_url) != bool(self.judge_model):
            raise ValueError("give both --judge-url and --judge-model")
        if self.judge_url and self.judge_url.username:
            raise ValueError("--judge-url cannot hold credentials; set VIGOR_JUDGE_API_KEY")
        return self
