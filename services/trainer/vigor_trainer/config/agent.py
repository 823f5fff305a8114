"""`[agent]`: what plays each rollout as an episode of several turns."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from vigor_proto.base import Name
from vigor_proto.episodes import MAX_HELD_EPISODES, AgentRef, EpisodeLimits
from vigor_trainer.config.rewards import names_a_function
from vigor_trainer.config.services import Strings

STARTED_AGENT = "VIGOR_STARTED_AGENT"
"""In this variable, a command tells its ranks the name of the agents service that it started."""
DEFAULT_NAME = "agent"
PYTHON_TOOL = "python"
OPENENV_SCHEMES = ("ws://", "wss://")
LOOPS = ("function", "tools", "environment", "command")
_FOR_THE_SERVICE = {"workers", "max_episodes", "keep_reasoning", "response_template", "args"}


def _names_tools(tools: list[str]) -> list[str]:
    return [tool if tool == PYTHON_TOOL else names_a_function(tool) for tool in tools]


def _names_an_environment(environment: str) -> str:
    if environment.startswith(("http://", "https://")):
        raise ValueError("an OpenEnv server is reached by WebSocket; write ws:// or wss://")
    if not (environment.startswith(OPENENV_SCHEMES) or ":" in environment):
        raise ValueError(f"{environment!r} is not file.py:Class, module:Class or a ws:// URL")
    return environment


class AgentConfig(EpisodeLimits):
    """`[agent]`: every rollout is an episode. Give one of `function`, `tools`, `environment` and
    `command`. `sampling.max_tokens` is then for each turn."""

    function: Annotated[str, AfterValidator(names_a_function)] | None = None
    """Your own loop, as `file.py:function` or `module:function`."""
    tools: Annotated[Strings, AfterValidator(_names_tools)] = []
    """Typed functions that the model may call, and `python` for the verifier's sandbox."""
    environment: Annotated[str, AfterValidator(_names_an_environment)] | None = None
    """A class with `reset` and `step`, as `file.py:Class`, or an OpenEnv server's `ws://` URL."""
    command: list[str] = []
    """A program to run for each episode, and its arguments."""
    name: Name | None = None
    """Every agents service with this `--name` plays the run's episodes. Given alone, no service is
    started."""
    side_effects: bool = True
    """Set it to false if an episode is safe to start early, on a guess, and then throw away."""
    workers: int | None = Field(None, ge=1, le=256)
    """Processes that run the agent. Default: one for each core, up to 4."""
    max_episodes: int | None = Field(None, ge=1, le=MAX_HELD_EPISODES)
    """Episodes to play at once. Default: 1,024."""
    keep_reasoning: bool = True
    """Earlier turns' reasoning stays in the context. If off, a template that drops it is obeyed."""
    chat_template: Path | None = None
    """A Jinja file that replaces the tokenizer's chat template, also in the trained model."""
    response_template: Path | None = None
    """A JSON file with transformers' `response_template`, for an unknown format of tool calls."""
    args: Strings = []
    """More arguments for `vigor serve agents`."""

    @property
    def loops(self) -> list[str]:
        """The keys given that say what the agent is."""
        return [key for key in LOOPS if getattr(self, key)]

    @property
    def references(self) -> list[str]:
        """The functions and classes that the service imports."""
        given = (self.function, *self.tools, self.environment)
        return [r for r in given if r and r != PYTHON_TOOL and not r.startswith(OPENENV_SCHEMES)]

    @property
    def templates(self) -> list[Path]:
        return [file for file in (self.chat_template, self.response_template) if file]

    @property
    def limits(self) -> EpisodeLimits:
        return EpisodeLimits(**self.model_dump(include=set(EpisodeLimits.model_fields)))

    def for_row(self, row: Any) -> AgentRef:
        name = self.name or os.environ.get(STARTED_AGENT) or DEFAULT_NAME
        return AgentRef(name=name, data=row, side_effects=self.side_effects)

    @model_validator(mode="after")
    def _is_one_agent(self) -> Self:
        if len(self.loops) > 1:
            raise ValueError(f"{' and '.join(self.loops)} each make a whole agent; keep one")
        if not (self.loops or self.name):
            raise ValueError(
                "give one of function, tools, environment and command, or the name of an agents "
                "service that already runs"
            )
        given = self.model_dump(include=_FOR_THE_SERVICE, exclude_defaults=True)
        if given and not self.loops:
            raise ValueError(f"{min(given)} cannot apply to a service that already runs")
        return self
