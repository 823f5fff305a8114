"""Which agent a service runs, and loading it."""

import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from vigor_agents.episode import Episode
from vigor_proto.errors import VigorError
from vigor_service.user_code import load_named

Agent = Callable[[Episode], Any]


class AgentSpec(msgspec.Struct):
    """One of these is set."""

    function: str | None
    tools: list[str]
    environment: str | None
    command: list[str]


def load_agent(spec: AgentSpec) -> Agent:
    """Imports only the loop that is needed, since a worker should start quickly."""
    if spec.tools:
        from vigor_agents.loops.tools import ToolLoop

        return ToolLoop(spec.tools)
    if spec.command:
        from vigor_agents.loops.command import Command

        return Command(spec.command)
    if spec.environment:
        from vigor_agents.loops.environment import EnvironmentLoop

        return EnvironmentLoop(spec.environment)
    function: Agent = load_named(spec.function or "")
    try:
        inspect.signature(function).bind("episode")
    except TypeError:
        raise VigorError(f"{spec.function} must take one argument, the episode") from None
    return function
