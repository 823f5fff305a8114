"""One batch at a time, as at staleness 0: VIGOR beside uniform, and with and without look-ahead.

The real allocator, over HTTP, on simulated engines. Both strategies get 8 rollouts a prompt.
"""

import argparse
from typing import NamedTuple

from tests.support.simulated_engine import SimulatedEngine
from tests.support.skipping_clock import run_skipping_idle_time
from tests.support.timed_stack import LengthsByPrompt, timed_stack

MAX_TOKENS = 1600
FIRST_STEP = 1000  # Look-ahead's constants were chosen on other batches.


class Workload(NamedTuple):
    batches: int
    prompts: int
    engines: int
    sequences: int
    """The most that each engine runs at once."""
    median_tokens: int
    engine: type[SimulatedEngine] = SimulatedEngine


WORKLOADS = {
    "busy": Workload(12, 64, 2, 64, 200),
    "roomy": Workload(12, 64, 2, 512, 200),
    "large": Workload(4, 256, 8, 512, 100),
    "by-prompt": Workload(12, 64, 2, 64, 200, LengthsByPrompt),
}


async def measure(load: Workload, strategy: str, lookahead: bool) -> tuple[float, int]:
    """A batch's mean seconds, and the tokens that the engines decoded."""
    flags = {"engine_concurrency": load.sequences, "lookahead": lookahead}
    settings = {"strategy": {"name": strategy}, "sampling": {"max_tokens": MAX_TOKENS}}
    async with timed_stack(
        load.engines, load.median_tokens, make_engine=load.engine, **flags
    ) as stack:
        steps = range(FIRST_STEP, FIRST_STEP + load.batches)
        runs = [await stack.run(load.prompts, step, **settings) for step in steps]
        return sum(seconds for seconds, _ in runs) / load.batches, stack.tokens


async def main(names: list[str]) -> None:
    print("workload   uniform s  round by round s  look-ahead s  over uniform  tokens")
    for name in names:
        load = WORKLOADS[name]
        uniform, _ = await measure(load, "uniform", lookahead=False)
        plain, plain_tokens = await measure(load, "vigor", lookahead=False)
        eager, tokens = await measure(load, "vigor", lookahead=True)
        print(
            f"{name:9}  {uniform:9.1f}  {plain:16.1f}  {eager:12.1f}"
            f"  {eager / uniform:11.2f}x  {tokens / plain_tokens:5.3f}x",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Workloads: {list(WORKLOADS)}")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    run_skipping_idle_time(main(parser.parse_args().workloads))
