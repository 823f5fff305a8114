"""The loop for typed tools: call what the model asks for, until it answers."""

import asyncio
import contextlib
import inspect
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError, to_json

from vigor_agents.episode import Episode, EpisodeOver
from vigor_agents.errors import is_outage
from vigor_agents.loops.calling import call
from vigor_proto.errors import VigorError, describe_faults, field_faults, first_line
from vigor_service.user_code import load_named, users_traceback

MAX_RESULT_CHARACTERS = 16_384


def python(episode: Episode, code: Annotated[str, Field(description="The program.")]) -> str:
    """Runs a Python program and returns what it prints. Nothing is kept between calls."""
    return episode.python(code)


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats its argument's name, in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name: str = function.__name__
        self._function = function
        self._shown_errors: set[type] = set()
        parameters = dict(inspect.signature(function).parameters)
        self._wants_episode = parameters.pop("episode", None) is not None
        hints = get_type_hints(function, {**function.__globals__}, {"Episode": Episode}, True)
        fields: dict[str, Any] = {}
        for name, parameter in parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if name not in hints or not is_named:
                raise VigorError(f"the tool {self.name} needs a name and a type for `{parameter}`")
            default = ... if parameter.default is parameter.empty else parameter.default
            # By alias, since an argument may be called `schema` or `json`, which pydantic uses.
            fields[f"{name}_"] = (Annotated[hints[name], Field(alias=name)], default)
        try:
            config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._arguments = create_model(self.name, __config__=config, **fields)
            schema = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except PydanticUserError as error:
            raise VigorError(f"the tool {self.name} has no schema: {first_line(error)}") from None
        del schema["title"], schema["additionalProperties"]
        described = {"name": self.name, "description": inspect.getdoc(function) or ""}
        self.schema = {"type": "function", "function": described | {"parameters": schema}}

    def run(self, runner: asyncio.Runner, episode: Episode, arguments: str) -> str:
        """The model's own mistakes go back to it as text. An outage does not."""
        try:
            return self._run(runner, episode, arguments)
        except EpisodeOver:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if is_outage(error):
                raise
            if type(error) not in self._shown_errors:
                self._shown_errors.add(type(error))
                print(f"the tool {self.name} raised {users_traceback(error)}", file=sys.stderr)
            return f"error: {type(error).__name__}: {error}"

    def _run(self, runner: asyncio.Runner, episode: Episode, arguments: str) -> str:
        try:
            checked = self._arguments.model_validate_json(arguments)
        except ValidationError as error:
            return f"error: {describe_faults(field_faults(error.errors()))}"
        given = {name[:-1]: value for name, value in checked}
        if self._wants_episode:
            given["episode"] = episode
        if isinstance(returned := call(runner, self._function, **given), str):
            return returned
        try:
            return to_json(returned, fallback=str).decode()
        except PydanticSerializationError:  # As for bytes that are not text.
            return repr(returned)


class ToolLoop:
    def __init__(self, names: list[str]) -> None:
        tools = [Tool(python if name == "python" else load_named(name)) for name in names]
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise VigorError(f"two tools have one name, among {json.dumps(names)}")

    def __call__(self, episode: Episode) -> None:
        messages, schemas = list(episode.messages), [t.schema for t in self._tools.values()]
        with contextlib.closing(asyncio.Runner()) as runner:
            while calls := (reply := episode.chat(messages, tools=schemas)).get("tool_calls"):
                messages.append(reply)
                for each in calls:
                    result = shortened(self._result(runner, episode, **each["function"]))
                    messages.append({"role": "tool", "tool_call_id": each["id"], "content": result})

    def _result(self, runner: asyncio.Runner, episode: Episode, name: str, arguments: str) -> str:
        if name not in self._tools:
            return f"error: there is no tool {name!r}; the tools are {', '.join(self._tools)}"
        return self._tools[name].run(runner, episode, arguments)


def shortened(result: str) -> str:
    result = result.encode(errors="replace").decode()
    if len(result) <= MAX_RESULT_CHARACTERS:
        return result
    half = MAX_RESULT_CHARACTERS // 2
    return f"{result[:half]}\n[{len(result) - 2 * half} characters left out]\n{result[-half:]}"
