"""Training and serving from a script or a notebook. See docs/python.md.

The caller's process only prepares and waits. It writes the rows (`_rows`) and the functions
(`_functions`) to files, and starts one child (`_process`), which does what the `vigor` command
would (`_supervisor`). The services' workers read the functions back (`_loading`).
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from vigor_rl._run import Run

if TYPE_CHECKING:
    from vigor_proto.errors import VigorError
    from vigor_rl._serving import LocalClient

__all__ = ["Run", "VigorError", "serve", "train"]

Rewards = Mapping[str, Any] | Sequence[Callable[..., Any]] | Callable[..., Any]


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    rewards: Rewards | None = None,
    agent: Any = None,
) -> Run:
    """Trains as `vigor train` does, and returns the finished run. Call it again to resume.

    `config` is a TOML file, or a dict of the same sections, where `data.train` and `data.eval` may
    hold the rows themselves. `rewards` maps the names of reward parts to functions of
    `(prompt, completions, data)`. `agent` is a function of an episode, a list of tools, or an
    environment's class.

    A failure raises `VigorError`. An interrupt saves the last finished step first.
    """
    _require("train", "cloudpickle", "tomli_w", "torch", "transformers")
    print("preparing the run", flush=True)  # The imports take a second or two.
    from vigor_rl._training import run_training

    return run_training(config, rewards, agent)


def serve(
    model: str | os.PathLike[str] | Run,
    rewards: Rewards | None = None,
    agent: Any = None,
    *,
    port: int | None = None,
    **settings: Any,
) -> LocalClient:
    """Starts an engine, a verifier and an allocator, and returns the SDK's `Client` for them.

    Closing the client, as a `with` block does, stops them. A `custom` task names one of `rewards`,
    and a prompt names `agent` as "agent". `port` is the allocator's. `settings` are keys of
    `[engine]`, such as `kind="vllm"`, or whole sections, such as `verifier={"workers": 2}`.
    """
    _require("serve", "cloudpickle", "tomli_w", "fastapi", "aiohttp")
    from vigor_rl._serving import start_serving

    return start_serving(model, rewards, agent, port, settings)


def __getattr__(name: str) -> Any:
    """`VigorError` brings pydantic with it, which takes longer to import than all the rest."""
    if name != "VigorError":
        raise AttributeError(f"module 'vigor_rl' has no attribute {name!r}")
    from vigor_proto.errors import VigorError

    return VigorError


def _require(function: str, *packages: str) -> None:
    from vigor_proto.errors import VigorError

    for package in packages:
        if not find_spec(package):
            raise VigorError(
                f"vigor_rl.{function} needs the package {package!r}: pip install 'vigor-rl[all]'"
            )
