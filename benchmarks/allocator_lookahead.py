"""VIGOR with and without look-ahead: the real allocator, over HTTP, on simulated engines."""

import argparse

from tests.support.skipping_clock import run_skipping_idle_time
from tests.support.timed_stack import timed_stack

PROMPTS, BATCHES, MEDIAN_TOKENS = 256, 4, 100
CASES = ["2:1600", "8:1600", "2:400"]


async def measure(engines: int, max_tokens: int, *, lookahead: bool) -> tuple[list[float], int]:
    async with timed_stack(engines, MEDIAN_TOKENS, lookahead=lookahead) as stack:
        sampling = {"max_tokens": max_tokens}
        runs = [await stack.run(PROMPTS, step, sampling=sampling) for step in range(BATCHES)]
        return [seconds for seconds, _ in runs], stack.tokens


async def main(cases: list[str]) -> None:
    print(f"{BATCHES} batches of {PROMPTS} prompts; median length {MEDIAN_TOKENS}")
    print("engines  max_tokens  plain s  look-ahead s  speed-up  (each batch)  tokens")
    for engines, max_tokens in (map(int, case.split(":")) for case in cases):
        plain, plain_tokens = await measure(engines, max_tokens, lookahead=False)
        eager, tokens = await measure(engines, max_tokens, lookahead=True)
        each = [slow / fast for slow, fast in zip(plain, eager, strict=True)]
        print(
            f"{engines:7}  {max_tokens:10}  {sum(plain) / BATCHES:7.1f}"
            f"  {sum(eager) / BATCHES:12.1f}  {sum(plain) / sum(eager):7.2f}x"
            f"  {min(each):.2f} to {max(each):.2f}  {tokens / plain_tokens:5.3f}x",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="ENGINES:MAX_TOKENS")
    run_skipping_idle_time(main(parser.parse_args().cases))
