"""The allocator's real loop and journal, on a virtual clock, with no socket.

A script says how long each rollout takes and what it earns, so a test sets the order of arrival.
"""

import asyncio
import json
import selectors
from array import array
from types import SimpleNamespace

from prometheus_client import CollectorRegistry

from vigor_allocator.api.intake import read_submission
from vigor_allocator.api.stream import BatchStream
from vigor_allocator.journal.memory import MemoryJournal
from vigor_allocator.journal.store import Capacity
from vigor_allocator.metrics import BatchMetrics
from vigor_allocator.run.owner import Owner, Services
from vigor_proto import Span, Verdict
from vigor_proto.rollout import Trajectory

CAPACITY = Capacity(max_bytes=2**30, max_open=8, retention_s=3600, lease_s=3600)


class _SkipsWaiting(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting for another"
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_SkipsWaiting())

    def time(self):
        return self._selector.now


class _NamesTokens:
    failure = warning = None

    async def decode(self, token_ids):
        return str(token_ids)


class ScriptedPool:
    """`draw(prompt_tokens, seed)` gives a rollout's seconds, length, and reward or None."""

    last_failure = None
    busy_s = 0.0
    tokenizer = _NamesTokens()

    def __init__(self, draw, places=10**6):
        self.draw = draw
        self.started = []
        """The prompt's tokens and the seed of each rollout that reached the engine."""
        self.needed_generations = set()
        self._free = places
        self._queue = []

    def why_stalled(self):
        return None

    async def wait_for_version(self, settings):
        pass

    async def open(self, *_):
        return self

    async def prepare(self, source, token_ids, temperature):
        return SimpleNamespace(token_ids=token_ids, max_tokens=2**31)

    async def generate(self, prepared, seed, priority, **_):
        self._queue.append((priority, place := asyncio.Future()))
        place.get_loop().call_soon(self._assign)
        priority.when_needed(lambda: self.needed_generations.add(place))
        try:
            await place
            priority.started = True
            self.started.append(slot := (tuple(prepared.token_ids.tolist()), seed))
            seconds, length, reward = self.draw(*slot)
            await asyncio.sleep(seconds)
        finally:
            priority.when_needed(None)
            self.needed_generations.discard(place)
            if not place.cancelled():
                self._free += 1
                place.get_loop().call_soon(self._assign)
        span = Span(array("i", [seed % 1000] * length), array("f", [-0.5] * length), 0)
        return Trajectory(spans=[span], text=json.dumps(reward), finish_reason="stop")

    def _assign(self):
        if not (self._free and self._queue):
            return
        waiting = (entry for entry in self._queue if not entry[1].done())
        self._queue = sorted(waiting, key=lambda entry: not entry[0].needed)
        while self._queue and self._free:
            self._free -= 1
            self._queue.pop(0)[1].set_result(None)


class _ReadsTheReward:
    urls = frozenset(["verifier"])

    def __init__(self):
        self.semaphore = self.paid_semaphore = asyncio.Semaphore(8)

    async def verify(self, items, avoid):
        await asyncio.sleep(0.001)
        rewards = [json.loads(text) for item in items for text in item.completions]
        verdicts = [
            Verdict(status="invalid_task" if r is None else "ok", reward=r) for r in rewards
        ]
        return "verifier", verdicts


def numbered_batch(prompts, **settings):
    task = {"type": "math", "answer": "1"}
    listed = [{"id": f"p{n}", "token_ids": [n], "task": task} for n in range(prompts)]
    return {"id": "batch", "prompts": listed, **settings}


async def own_once(journal, pool, *, lookahead=True, seconds=None):
    """Claims the batch and runs it. After `seconds` it stops dead, as a killed replica does."""
    services = Services(
        journal, pool, _ReadsTheReward(), BatchMetrics(CollectorRegistry()), lookahead
    )
    lease = await journal.claim("batch")
    try:
        async with asyncio.timeout(seconds):
            await Owner(lease, await journal.state("batch"), services).run()
    except TimeoutError:
        await journal.release(lease)


def run_scripted(batch, pool, *, lookahead=True, owners_die_after=()):
    """The groups by prompt id, the summary, and the virtual seconds that the batch took."""

    async def run():
        journal = MemoryJournal(CAPACITY)
        await journal.accept(read_submission(json.dumps(batch).encode(), 2**30).batch)
        for seconds in [*owners_die_after, 10**5]:
            if await journal.is_open("batch"):
                await own_once(journal, pool, lookahead=lookahead, seconds=seconds)
        assert not await journal.is_open("batch")
        chunks = [
            chunk async for chunk in BatchStream(journal, await journal.state("batch"), 0).chunks()
        ]
        *groups, summary = map(json.loads, b"".join(chunks).splitlines())
        assert [group.pop("seq") for group in groups] == [*range(1, len(batch["prompts"]) + 1)]
        return SimpleNamespace(
            groups={group["prompt_id"]: group for group in groups},
            summary=summary,
            chunk_sizes=[len(chunk) for chunk in chunks],
            seconds=asyncio.get_running_loop().time(),
        )

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(run())
