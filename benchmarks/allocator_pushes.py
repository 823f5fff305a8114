"""Tokens a second in a run that pushes after every step: the real allocator, on simulated engines.

Batches and pushes follow the trainer's `Schedule`. Every case generates the very same groups, and
only their tokens count: not those of wrong guesses, nor those that are prefilled again.
"""

import argparse
import asyncio
import functools
import re
import time

from tests.support.simulated_engine import REAL_TIMING, SimulatedEngine
from tests.support.skipping_clock import run_skipping_idle_time
from tests.support.timed_stack import TimedStack, timed_stack
from vigor_trainer.loop.schedule import Schedule

ENGINES, SEQUENCES = 2, 64
PROMPTS, MEDIAN_TOKENS, MAX_TOKENS = 64, 200, 1600
TRAIN_S, LOAD_S, PREFILL_MS_PER_TOKEN = 5, 1, 0.04
# Batches end in bursts of up to three, so the measured steps are a multiple of 2 and of 3.
WARM_UP_STEPS, STEPS = 3, 18
PUSHES = {
    "trainer": "as the trainer makes them",
    "waiting": "wait for started batches, which are pinned",
    "none": "the same batches in flight, with no pushes",
}
CASES = [
    "vigor:0:trainer",
    *(f"vigor:{staleness}:{pushes}" for staleness in (1, 2) for pushes in PUSHES),
    *(f"uniform:{staleness}:trainer" for staleness in (0, 1, 2)),
]
_STEP_MS = REAL_TIMING["step_ms"] + SEQUENCES * REAL_TIMING["step_ms_per_sequence"]
SATURATED = ENGINES * SEQUENCES * 1000 / _STEP_MS
_SPAN_LENGTH = re.compile(rb'"tokens":(\d+)')


class Run:
    def __init__(
        self, stack: TimedStack, strategy: str, staleness: int, pushes: str, seed: int
    ) -> None:
        self._stack, self._schedule, self._pushes = stack, Schedule(staleness), pushes
        self._settings = {"strategy": {"name": strategy}, "sampling": {"max_tokens": MAX_TOKENS}}
        self._settings |= {"seed": seed, "pin_policy": self._schedule.pins_policy}
        if pushes == "waiting":
            self._settings["pin_policy"] = True
        self._submitted: set[int] = set()
        self._loading: dict[int, asyncio.Task[None]] = {}

    async def tokens_a_second(self) -> float:
        # An idle connection would be closed just as training ends, and lose the push.
        self._stack.api.headers["connection"] = "close"
        await self._push(0)
        for step in range(1, WARM_UP_STEPS + 1):
            await self._take_step(step)
        began = time.monotonic()
        tokens = [await self._take_step(WARM_UP_STEPS + 1 + step) for step in range(STEPS)]
        seconds = time.monotonic() - began
        for push in self._loading.values():
            push.cancel()
        return sum(tokens) / seconds

    async def _take_step(self, step: int) -> int:
        for ahead in sorted(set(self._schedule.in_flight(step)) - self._submitted):
            version = 0 if self._pushes == "none" else self._schedule.oldest_version(ahead)
            await self._stack.submit(PROMPTS, ahead, min_policy_version=version, **self._settings)
            self._submitted.add(ahead)
        groups = await self._stack.api.get(f"/v1/batches/step{step}/groups")
        assert b'"status":"completed"' in groups.content[-1000:], groups.content[-1000:]
        await asyncio.sleep(TRAIN_S)
        if self._pushes != "none":
            self._loading[step] = asyncio.create_task(self._push(step))
            if needed := self._loading.get(self._schedule.oldest_version(step + 1)):
                await needed
        return sum(map(int, _SPAN_LENGTH.findall(groups.content)))

    async def _push(self, version: int) -> None:
        if previous := self._loading.get(version - 1):
            await previous
        update = {"version": version, "path": f"/weights/v{version}"}
        (await self._stack.api.put("/v1/policy", json=update, timeout=600)).raise_for_status()


async def main(cases: list[str], seed: int) -> None:
    engine = functools.partial(
        SimulatedEngine,
        load_s=LOAD_S,
        prefill_ms_per_token=PREFILL_MS_PER_TOKEN,
        seeds_by_weights=False,
    )
    print(f"{STEPS} steps of {PROMPTS} prompts; saturated engines give {SATURATED:.0f} tokens/s")
    print("strategy  staleness  pushes   tokens/s  of saturated")
    for strategy, staleness, pushes in (case.split(":") for case in cases):
        async with timed_stack(
            ENGINES, MEDIAN_TOKENS, make_engine=engine, engine_concurrency=SEQUENCES
        ) as stack:
            rate = await Run(stack, strategy, int(staleness), pushes, seed).tokens_a_second()
        row = f"{strategy:8}  {staleness:>9}  {pushes:7}  {rate:8.0f}  {rate / SATURATED:12.1%}"
        print(row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"PUSHES: {PUSHES}")
    parser.add_argument("cases", nargs="*", default=CASES, metavar="STRATEGY:STALENESS:PUSHES")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    run_skipping_idle_time(main(options.cases, options.seed))
