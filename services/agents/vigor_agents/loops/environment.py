"""The loop for an environment: show the model what it says, and hand it the model's reply."""

import asyncio
import contextlib
import inspect
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from vigor_agents.episode import Episode, EpisodeOver
from vigor_agents.loops.calling import call
from vigor_proto.errors import VigorError
from vigor_service.user_code import load_named

Reward = float | dict[str, float]


class EnvironmentLoop:
    def __init__(self, source: str) -> None:
        self._make: Callable[[], Any]
        if source.startswith(("ws://", "wss://")):
            from vigor_agents.loops.openenv import OpenEnvSession

            self._make = partial(OpenEnvSession, source)
            return
        self._make = load_named(source)
        if isinstance(self._make, type):
            for method in ("reset", "step"):
                if not hasattr(self._make, method):
                    raise VigorError(f"the environment {source} has no method `{method}`")

    def __call__(self, episode: Episode) -> Reward | None:
        """The sum of the steps' rewards. If no step gave one, the row's task grades, if it can."""
        with contextlib.closing(asyncio.Runner()) as runner:
            environment = self._make()
            try:
                total = _total(_play(runner, environment, episode))
                return 0.0 if total is None and episode.needs_reward else total
            finally:
                if hasattr(environment, "close"):
                    call(runner, environment.close)


def _play(runner: asyncio.Runner, environment: Any, episode: Episode) -> list[Any]:
    shown = _text(call(runner, environment.reset, episode.seed, episode.data), "reset")
    messages, rewards, done = _opening(episode.messages, shown), [], False
    # An async environment's loop must run during a turn, or its connections would miss their pings.
    is_async = inspect.iscoroutinefunction(environment.step)
    with contextlib.suppress(EpisodeOver):
        while not done:
            if is_async:
                reply = runner.run(asyncio.to_thread(episode.chat, messages))
            else:
                reply = episode.chat(messages)
            step = call(runner, environment.step, reply["content"])
            if not isinstance(step, tuple | list) or len(step) != 3:
                raise VigorError(f"step returned {reprlib.repr(step)}, not (text, reward, done)")
            shown, reward, done = step
            rewards.append(reward)
            if not done:
                messages += [reply, {"role": "user", "content": _text(shown, "step")}]
    return rewards


def _opening(prompt: list[dict[str, Any]], shown: str) -> list[dict[str, Any]]:
    """Many templates refuse two user messages in a row, so the first text joins the prompt."""
    if not prompt or prompt[-1]["role"] != "user":
        return [*prompt, {"role": "user", "content": shown}]
    parts = dict.fromkeys(filter(None, (prompt[-1]["content"], shown)))
    return [*prompt[:-1], {"role": "user", "content": "\n\n".join(parts)}]


def _text(value: Any, method: str) -> str:
    if not isinstance(value, str):
        raise VigorError(f"{method} gave {reprlib.repr(value)} to show the model, not a string")
    return value


def _total(rewards: list[Any]) -> Reward | None:
    given = [reward for reward in rewards if reward is not None]
    if not any(isinstance(reward, Mapping) for reward in given):
        return sum(map(_number, given)) if given else None
    parts: Counter[str] = Counter()
    for reward in given:
        if isinstance(reward, Mapping):
            parts.update({name: _number(value) for name, value in reward.items()})
        elif _number(reward):
            raise VigorError("some steps gave a number as their reward, and others a dict of parts")
    return dict(parts) or 0.0


def _number(reward: Any) -> float:
    if isinstance(reward, str) or not hasattr(reward, "__float__"):
        raise VigorError(f"step gave the reward {reprlib.repr(reward)}, which is not a number")
    return float(reward)
