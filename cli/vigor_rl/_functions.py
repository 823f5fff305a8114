"""Sends functions that were given in Python to the verifier's and the agents' workers.

Those import `file.py:name`, so each function gets a small file that loads it from a pickle. The
file also holds the function's fingerprint, so that a resume notices an edit as it does in any file.
"""

import hashlib
import inspect
import linecache
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from vigor_proto import VigorError
from vigor_proto.errors import first_line
from vigor_rl._fingerprint import Fingerprinter, Unpicklable
from vigor_rl._loading import FILE_PREFIX
from vigor_rl._pickling import FunctionPickler, sending_unimportable_modules
from vigor_rl._sections import GivenFile, name_of, subsection
from vigor_trainer.config.loading import Table
from vigor_trainer.store.files import writing

_LOADER = '''\
"""Stands for a function that was given in Python. Its fingerprint is {fingerprint}."""

from vigor_rl._loading import load

globals()[{name!r}] = load({kind!r}, {name!r})
'''

Function = Callable[..., Any]


def replace_functions(sections: Table, folder: Path, as_plugins: bool = False) -> None:
    """Puts a `GivenFile` in the config for each function, and writes its files in `folder`.

    With `as_plugins`, the rewards become functions that `custom` tasks name, and not parts.
    """
    _replace_rewards(sections, folder, as_plugins)
    if agent := sections.get("agent"):
        _replace_agent(agent, folder)


def _replace_rewards(sections: Table, folder: Path, as_plugins: bool) -> None:
    parts = {name: part for name, part in sections["rewards"].items() if isinstance(part, dict)}
    given = {name: p["function"] for name, p in parts.items() if callable(p.get("function"))}
    for name, function in given.items():
        _check_reward(name, function)
    files = _write("rewards", given, folder)
    verifier, task = subsection(sections, "verifier"), subsection(sections, "data").get("task")
    if files and (verifier.get("url") or subsection(sections, "allocator").get("url")):
        raise VigorError(
            "rewards: a verifier that already runs takes no function from Python; leave out "
            "verifier.url and allocator.url, or start it with --plugin file.py:function"
        )
    for name, part in parts.items():
        part |= {"function": files[name]} if name in files else {}
        # As a part too, the function that is the rows' own task would count twice.
        is_the_task = isinstance(task, dict) and task.get("name") == name and name in files
        if part.keys() == {"function"} and (as_plugins or is_the_task):
            listed = verifier.get("plugins", [])
            listed = listed if isinstance(listed, list) else [listed]
            verifier["plugins"] = [*listed, sections["rewards"].pop(name)["function"]]


def _replace_agent(agent: Table, folder: Path) -> None:
    given = {key: agent[key] for key in ("function", "environment") if callable(agent.get(key))}
    if "function" in given:
        _check_call("agent", given["function"], "one argument, the episode", "episode")
    if "environment" in given:
        _check_environment(given["environment"])
    tools = agent.get("tools", [])
    tools = tools if isinstance(tools, list) else [tools]
    for tool in filter(callable, tools):
        if (name := name_of(tool)) in given or not name.isidentifier():
            raise VigorError(f"agent: each tool needs a name of its own, and one is called {name}")
        given[name] = _as_tool(tool, name)
    files = _write("agent", given, folder)
    if tools:
        agent["tools"] = [files.pop(name_of(tool)) if callable(tool) else tool for tool in tools]
    agent |= files


def _check_reward(name: str, function: Function) -> None:
    named = inspect.signature(function).parameters.keys() & {"token_counts", "finish_reasons"}
    wanted = "(prompt, completions, data), and return a reward for each completion"
    _check_call(f"rewards.{name}", function, wanted, 1, 2, 3, **dict.fromkeys(named))


def _check_environment(make: Function) -> None:
    for method in ("reset", "step") if isinstance(make, type) else ():
        if not hasattr(make, method):
            raise VigorError(f"agent: the environment {make.__name__} has no method `{method}`")
    _check_call("agent", make, "no arguments, since each episode makes its own environment")


def _check_call(key: str, function: Function, wanted: str, /, *args: Any, **kwargs: Any) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        raise VigorError(f"{key}: {name_of(function)}{signature} must take {wanted}") from None


def _as_tool(function: Function, name: str) -> Function:
    """A plain function that shows the model what `function` would.

    Its types are looked up here, since a pickle lacks the globals that only annotations name. The
    model does not see the keywords that a `partial` has fixed.
    """
    try:
        signature = inspect.signature(function, eval_str=True, locals={"Episode": Any})
    except NameError as error:
        raise VigorError(f"agent: the tool {name} has a type that is unknown: {error}") from None
    fixed, described = (
        (function.keywords, function.func) if type(function) is partial else ({}, function)
    )
    shown = [each for each in signature.parameters.values() if each.name not in fixed]
    for each in shown:
        if each.annotation is each.empty and each.name != "episode":
            raise VigorError(f"agent: the tool {name} needs a type for `{each.name}`")

    def tool(**arguments: Any) -> Any:
        return function(**arguments)

    tool.__name__, tool.__doc__ = name, inspect.getdoc(described)
    tool.__annotations__ = {each.name: each.annotation for each in shown if each.name != "episode"}
    vars(tool)["__signature__"] = inspect.Signature(shown)
    return tool


def _write(kind: str, functions: dict[str, Function], folder: Path) -> dict[str, GivenFile]:
    if not functions:
        return {}
    path = folder / f"{kind}.pickle"
    with sending_unimportable_modules(), writing(path), path.open("wb") as file:
        walk = Fingerprinter(FunctionPickler(file))
        digests = {name: _fingerprint(walk, kind, name, f) for name, f in functions.items()}
        sources = {name: lines for name in walk.source_files if (lines := linecache.getlines(name))}
        search_path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        FunctionPickler(file).dump((search_path, sources, walk.module_values))
        try:
            FunctionPickler(file).dump({_identifier(name): f for name, f in functions.items()})
        except OSError:
            raise
        except Exception as error:
            raise VigorError(f"{kind}: cannot be sent to a worker: {first_line(error)}") from None
    return {name: _write_loader(kind, name, digest, folder) for name, digest in digests.items()}


def _fingerprint(walk: Fingerprinter, kind: str, name: str, function: Function) -> str:
    subject = f"{kind}: {name_of(function) if kind == 'agent' else name}"
    try:
        # A tool's name and description are part of the prompt.
        return walk.fingerprint((function, function.__doc__ if kind == "agent" else None))
    except RecursionError:
        raise VigorError(f"{subject} uses a value that is nested too deeply to copy") from None
    except Unpicklable as error:
        uses = ", which uses ".join(f"`{variable}`" for variable in error.variables[:4])
        raise VigorError(
            f"{subject} runs in other processes, but it {f'uses {uses}, which ' if uses else ''}"
            f"cannot be copied there ({error}); make that value inside the function, or in a "
            "helper under functools.cache so that each process makes it once"
        ) from None


def _write_loader(kind: str, name: str, fingerprint: str, folder: Path) -> GivenFile:
    name = _identifier(name)
    given = GivenFile(Path("functions", f"{FILE_PREFIX}{kind}_{name}.py"), fingerprint, name)
    (folder / given.path).parent.mkdir(exist_ok=True)
    text = _LOADER.format(fingerprint=fingerprint, kind=kind, name=name)
    (folder / given.path).write_text(text, encoding="utf-8")
    return given


def _identifier(part: object) -> str:
    """A part may have any name, but the function behind it may not."""
    if (name := str(part)).isidentifier():
        return name
    letters = re.sub(r"\W", "_", name[:32], flags=re.ASCII)
    return f"_{letters}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
