"""Rollouts a second with two batches in flight: VIGOR beside uniform, on simulated engines."""

import asyncio
import itertools

import uvloop

from tests.support.allocators import uniform
from tests.support.timed_stack import timed_stack

PROMPTS, MEDIAN_TOKENS, MAX_TOKENS = 256, 100, 1600
BATCHES, IN_FLIGHT = 12, 2
ENGINES = (2, 8)
STRATEGIES = (uniform(8), {"name": "vigor"})


async def rollouts_a_second(engines: int, strategy: dict[str, object], delay_s: float) -> float:
    await asyncio.sleep(delay_s)
    async with timed_stack(engines, median_tokens=MEDIAN_TOKENS) as stack:
        steps = iter(range(BATCHES))

        async def one_after_another() -> float:
            settings = {"strategy": strategy, "sampling": {"max_tokens": MAX_TOKENS}}
            runs = [await stack.run(PROMPTS, step, **settings) for step in steps]
            return sum(summary["rollouts"] for _, summary in runs) / sum(s for s, _ in runs)

        return sum(await asyncio.gather(*(one_after_another() for _ in range(IN_FLIGHT))))


async def main() -> None:
    cases = itertools.product(ENGINES, STRATEGIES)
    rates = await asyncio.gather(*(rollouts_a_second(*c, 3.0 * n) for n, c in enumerate(cases)))
    print(f"{BATCHES} batches of {PROMPTS} prompts, {IN_FLIGHT} in flight; rollouts a second")
    print("engines  uniform  vigor  ratio")
    for engines, baseline, vigor in zip(ENGINES, rates[::2], rates[1::2], strict=True):
        print(f"{engines:7}  {baseline:7.0f}  {vigor:5.0f}  {vigor / baseline:5.0%}")


if __name__ == "__main__":
    uvloop.run(main())
