"""The agents service's flags and variables."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, Json, SecretStr, model_validator
from pydantic_settings import NoDecode

from vigor_agents.loops.spec import AgentSpec
from vigor_proto.base import Name
from vigor_proto.episodes import MAX_HELD_EPISODES
from vigor_service.settings import Repeated, ServerSettings

_MOST_DEFAULT_WORKERS = 4


class Settings(ServerSettings):
    port: int = Field(8703, ge=0, le=65535)
    """The port to bind. With 0 the system picks one, and the log names it."""
    max_body_mb: int = Field(32, ge=1)
    """The largest request body."""
    model: str
    """The policy's folder or Hub name. Only its tokenizer is loaded."""
    allocator: Repeated = Field(default_factory=lambda: ["http://127.0.0.1:8700"], min_length=1)
    """An allocator's URL, called with the API key. Default: http://127.0.0.1:8700."""
    name: Name = "agent"
    """What prompts call this agent. Replicas share a name."""
    function: str | None = None
    """Your own loop, as `file.py:function` or `module:function`."""
    tool: Repeated = Field(default_factory=list)
    """A typed function that the model may call, or `python` for the verifier's sandbox."""
    environment: str | None = None
    """A class with `reset` and `step`, or an OpenEnv server's `ws://` URL."""
    command: str | None = None
    """A program to run for each episode, with its arguments quoted as for a shell."""
    max_episodes: int = Field(1024, ge=1, le=MAX_HELD_EPISODES)
    """Episodes that this replica plays at once."""
    workers: int = Field(min(os.cpu_count() or 1, _MOST_DEFAULT_WORKERS), ge=1, le=256)
    """Processes that run the agent. Each episode has a thread in one of them."""
    frozen_s: float = Field(60, ge=1)
    """A worker that does not answer for this long is replaced, and its episodes start again."""
    verifier: Repeated = Field(default_factory=list)
    """A verifier's URL, for the `python` tool."""
    verifier_api_key: SecretStr | None = None
    """The verifiers' key, if it differs from this service's."""
    public_url: str | None = None
    """Where agents reach this replica, for one that calls the model from another machine."""
    chat_template: Path | None = None
    """A Jinja file that replaces the tokenizer's chat template."""
    chat_template_kwargs: Annotated[Json[dict[str, Any]] | None, NoDecode] = None
    """A JSON object for the chat template, such as `{"enable_thinking": false}`."""
    response_template: Path | None = None
    """A JSON file with transformers' `response_template`, for an unknown format of tool calls."""
    keep_reasoning: bool = True
    """Earlier turns' reasoning stays in the context. If off, a template that drops it is obeyed."""
    trust_remote_code: bool = False
    """Run code that comes with the tokenizer."""

    @model_validator(mode="after")
    def _has_one_agent(self) -> Self:
        if sum(map(bool, (self.function, self.tool, self.environment, self.command))) != 1:
            raise ValueError("give one of --function, --tool, --environment and --command")
        if "python" in self.tool and not self.verifier:
            raise ValueError("the python tool runs in a verifier's sandbox; give --verifier URL")
        self.agent()
        return self

    def agent(self) -> AgentSpec:
        return AgentSpec(
            self.function, self.tool, self.environment, shlex.split(self.command or "")
        )
