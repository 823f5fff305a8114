"""VIGOR with and without look-ahead, over HTTP, on simulated engines.

The cases mostly wait for their engines, so they run side by side, each on processes of its own.
"""

import asyncio

import uvloop

from tests.support.timed_stack import timed_stack

PROMPTS, BATCHES, MEDIAN_TOKENS = 256, 4, 100
CASES = [(2, 16), (8, 16), (2, 4)]
"""Engines, and `max_tokens` as a multiple of the median length."""
MODES = ("--no-lookahead", "--lookahead")


async def measure(engines: int, cap: int, mode: str, delay_s: float) -> tuple[list[float], int]:
    await asyncio.sleep(delay_s)
    async with timed_stack(engines, mode, median_tokens=MEDIAN_TOKENS) as stack:
        sampling = {"max_tokens": cap * MEDIAN_TOKENS}
        runs = [await stack.run(PROMPTS, step, sampling=sampling) for step in range(BATCHES)]
        return [seconds for seconds, _ in runs], stack.tokens


async def main() -> None:
    runs = [(*case, mode) for case in CASES for mode in MODES]
    results = await asyncio.gather(*(measure(*run, 2.0 * n) for n, run in enumerate(runs)))
    print(f"{BATCHES} batches of {PROMPTS} prompts; median length {MEDIAN_TOKENS}")
    print("engines  max_tokens  plain s  look-ahead s  speed-up  (each batch)   tokens")
    for (engines, cap), (plain, plain_tokens), (eager, tokens) in zip(
        CASES, results[::2], results[1::2], strict=True
    ):
        each = [slow / fast for slow, fast in zip(plain, eager, strict=True)]
        print(
            f"{engines:7}  {cap * MEDIAN_TOKENS:10}  {sum(plain) / BATCHES:7.1f}"
            f"  {sum(eager) / BATCHES:12.1f}  {sum(plain) / sum(eager):7.2f}x"
            f"  {min(each):.2f} to {max(each):.2f}  {tokens / plain_tokens:6.3f}x"
        )


if __name__ == "__main__":
    uvloop.run(main())
