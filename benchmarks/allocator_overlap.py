"""Rollouts a second with two batches in flight: VIGOR beside uniform, on simulated engines."""

import argparse
import asyncio

from tests.support.allocators import uniform
from tests.support.skipping_clock import run_skipping_idle_time
from tests.support.timed_stack import timed_stack

MEDIAN_TOKENS, MAX_TOKENS = 100, 1600
BATCHES, IN_FLIGHT = 20, 2
FIRST_STEP = 100  # Look-ahead's constants were chosen on earlier steps.
CASES = ["1:256", "2:256", "8:256"]


async def rollouts_a_second(engines: int, prompts: int, strategy: dict[str, object]) -> float:
    async with timed_stack(engines, MEDIAN_TOKENS) as stack:
        steps = iter(range(FIRST_STEP, FIRST_STEP + BATCHES))

        async def one_after_another() -> float:
            settings = {"strategy": strategy, "sampling": {"max_tokens": MAX_TOKENS}}
            runs = [await stack.run(prompts, step, **settings) for step in steps]
            return sum(summary["rollouts"] for _, summary in runs) / sum(s for s, _ in runs)

        return sum(await asyncio.gather(*(one_after_another() for _ in range(IN_FLIGHT))))


async def main(cases: list[str]) -> None:
    print(f"{BATCHES} batches, {IN_FLIGHT} in flight; rollouts a second")
    print("engines  prompts  uniform  vigor  ratio")
    for engines, prompts in (map(int, case.split(":")) for case in cases):
        baseline = await rollouts_a_second(engines, prompts, uniform(8))
        vigor = await rollouts_a_second(engines, prompts, {"name": "vigor"})
        row = f"{engines:7}  {prompts:7}  {baseline:7.0f}  {vigor:5.0f}  {vigor / baseline:5.0%}"
        print(row, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="ENGINES:PROMPTS")
    run_skipping_idle_time(main(parser.parse_args().cases))
