"""What a turn costs, and how busy slow tools leave the engines. The engines are simulated; the
allocator, Redis and the agents service are real processes."""

import argparse
import contextlib
import tempfile
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import httpx
import numpy as np
import psutil
from pydantic_core import to_json

from tests.support.processes import Server, redis_server, vigor_server
from tests.support.simulated_agents import save_simulated_tokenizer, simulated_agents
from tests.support.simulated_engine import simulated_engine_process
from vigor_agents.gateway.openai_chat import ChatCompletion
from vigor_agents.gateway.protocol import decoder
from vigor_client import Client

_GROUP = 8
_WINDOWS = ((2, 11), (21, 30), (41, 50))
_LONG = 60
"""Past the last window, which would otherwise hold the work of ending the episodes."""


class Measured(NamedTuple):
    turns: int
    tokens: int
    seconds: float
    cpu_s: dict[str, float]

    def ms_a_turn(self) -> dict[str, float]:
        return {name: 1000 * cpu_s / self.turns for name, cpu_s in self.cpu_s.items()}


class Services(NamedTuple):
    client: Client
    redis: Server
    allocator: Server
    agents: Server

    def cpu_s(self) -> dict[str, float]:
        service = psutil.Process(self.agents.process.pid)
        processes = {
            "allocator": [psutil.Process(self.allocator.process.pid)],
            "Redis": [psutil.Process(self.redis.process.pid)],
            "gateway": [service],
            "workers": service.children(),
        }
        return {name: sum(sum(p.cpu_times()[:2]) for p in each) for name, each in processes.items()}

    def turns_started(self) -> float:
        lines = httpx.get(f"{self.allocator.url}/metrics", verify=False).text.splitlines()
        return sum(float(x.split()[-1]) for x in lines if "queue_wait_seconds_count" in x)

    def play(self, episodes: int, turns: int, **data: float) -> Measured:
        agent = {"name": "agent", "data": {"turns": turns, **data}}
        prompts = [
            {"id": str(n), "text": f"Problem {n}.", "agent": agent, "task": {"type": "episode"}}
            for n in range(episodes // _GROUP)
        ]
        batch = {
            "prompts": prompts,
            "strategy": {"name": "uniform", "rollouts": _GROUP},
            "episode": {"max_turns": turns},
        }
        before, began = self.cpu_s(), time.monotonic()
        with self.client.stream(batch) as groups:
            played = [turn for group in groups for r in group.rollouts for turn in r.turns]
        seconds, after = time.monotonic() - began, self.cpu_s()
        assert len(played) == episodes * turns
        tokens = sum(turn.sampled_tokens for turn in played)
        return Measured(len(played), tokens, seconds, {k: after[k] - before[k] for k in after})


@contextlib.contextmanager
def services(step_ms: float, places: int) -> Iterator[Services]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        redis = stack.enter_context(redis_server(folder))
        flags = ["--redis", redis.url, "--vocab-size", 50_000, "--engine-concurrency", places]
        for _ in range(2):
            engine = simulated_engine_process(median_tokens=48, sigma=0.5, step_ms=step_ms)
            flags += ["--engine", stack.enter_context(engine).url]
        allocator = stack.enter_context(vigor_server("allocator", *flags))
        agents = stack.enter_context(
            simulated_agents(save_simulated_tokenizer(folder), [allocator])
        )
        yield Services(stack.enter_context(Client(allocator.url)), redis, allocator, agents)


def _show(name: str, ms: dict[str, float]) -> None:
    parts = ", ".join(f"{part} {each:.2f}" for part, each in ms.items())
    print(f"{name:26}{sum(ms.values()):5.2f} ms of CPU a turn ({parts})", flush=True)


def growth() -> None:
    """An agent whose history stays short is the baseline: its windows differ only by noise."""
    with services(step_ms=0, places=512) as running:
        running.play(64, 2)
        for name, remembers in (("whole history", _LONG), ("history of 10 turns", 10)):
            print(name)
            for (first, last), ms in _by_window(running, remembers).items():
                _show(f"  turns {first} to {last}", ms)
    print(f"the request alone: {_request_ms(6):.2f} ms at turn 6, {_request_ms(45):.2f} at turn 45")


def _by_window(running: Services, remembers: int) -> dict[tuple[int, int], dict[str, float]]:
    """The episodes advance about in step, so the count of all their turns says where they are."""
    episodes, counts, used = 192, [], []
    with ThreadPoolExecutor(1) as thread:
        before = running.turns_started()
        playing = thread.submit(running.play, episodes, _LONG, remembers=remembers)
        while not wait([playing], timeout=0.25).done:
            counts.append(running.turns_started() - before)
            used.append(running.cpu_s())
        playing.result()

    def ms_a_turn(name: str, first: int, last: int) -> float:
        ends = [(first - 1) * episodes, last * episodes]
        start, end = np.interp(ends, counts, [each[name] for each in used])
        return 1000 * (end - start) / (ends[1] - ends[0])

    return {window: {name: ms_a_turn(name, *window) for name in used[0]} for window in _WINDOWS}


def _request_ms(turn: int) -> float:
    """The part that must grow: the agent writes its whole history, and the gateway reads it."""
    exchange = [
        {"role": "user", "content": "The tool's result number 10."},
        {"role": "assistant", "content": " w12345" * 54},
    ]
    body, read = {"messages": exchange * turn}, decoder(ChatCompletion)
    return timeit.timeit(
        lambda: read(to_json(body)).request(), timer=time.process_time, number=1000
    )


def at_scale() -> None:
    """Each engine has 32 places, and a turn holds one for about 0.4 s."""
    with services(step_ms=8, places=32) as running:
        instant, slow = running.play(1000, 8), running.play(1000, 8, tool_s=1)
    _show("1,000 episodes of 8 turns", instant.ms_a_turn())
    for name, run in (("instant tools", instant), ("tools of a second", slow)):
        print(f"{name:26}{run.tokens / run.seconds:5.0f} tokens a second, of the engines' 8000")
    print(f"{'their ratio':26}{slow.tokens / slow.seconds * instant.seconds / instant.tokens:5.0%}")


def main() -> None:
    parts = {"growth": growth, "scale": at_scale}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
