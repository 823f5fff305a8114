"""An allocator in front of simulated engines with real timing, for benchmarks."""

import collections
import contextlib
import json
import math
import random
import resource
import statistics
import time

from tests.support.allocators import allocator, batch_of
from tests.support.fake_verifier import FakeVerifier
from tests.support.simulated_engine import REAL_TIMING, SimulatedEngine
from tests.support.simulated_model import VOCAB_SIZE, digest, pass_rate, split_prompt


class LengthsByPrompt(SimulatedEngine):
    """Lengths differ mostly between prompts, and are longest where rewards are mixed."""

    def __init__(self, median_tokens, **options):
        super().__init__(**options)
        self._median_tokens = median_tokens

    def _begin(self, body, token_ids, weights):
        prompt, _ = split_prompt(token_ids)
        # The share of prompts whose `pass_rate` is further from a half.
        rank = math.acos(abs(2 * pass_rate(prompt) - 1)) * 2 / math.pi
        mixedness = statistics.NormalDist().inv_cdf(min(max(rank, 1e-6), 1 - 1e-6))
        own = random.Random(digest("length", prompt)).gauss()
        # The three parts add up to a sigma of 0.8.
        self._lengths = (self._median_tokens * math.exp(0.5 * (mixedness + own)), 0.37)
        return super()._begin(body, token_ids, weights)


class TimedStack:
    def __init__(self, api, engines):
        self.api, self.engines = api, engines

    @property
    def tokens(self):
        """Decoded so far, for cancelled requests too."""
        return sum(engine.stats()["tokens"] for engine in self.engines)

    async def submit(self, prompts, step, **settings):
        batch = batch_of(prompts, f"step{step}", step=step, **settings)
        for number, prompt in enumerate(batch["prompts"]):
            prompt["token_ids"] = [step, number, *range(1000, 1062)]
        await self.api.submit(batch)

    async def read(self, step):
        """Reads all of a batch, without the cost of parsing it. Returns the summary."""
        tail = b""
        async with self.api.stream("GET", f"/v1/batches/step{step}/groups") as reply:
            async for chunk in reply.aiter_raw():
                tail = (tail + chunk[-1000:])[-1000:]
        summary = json.loads(tail.splitlines()[-1])
        assert summary["status"] == "completed", summary
        return summary

    async def run(self, prompts, step, **settings):
        """Submits a batch and reads it. Returns the seconds and the summary."""
        began = time.monotonic()
        await self.submit(prompts, step, **settings)
        summary = await self.read(step)
        return time.monotonic() - began, summary


@contextlib.asynccontextmanager
async def timed_stack(
    engines, median_tokens, start=allocator, make_engine=SimulatedEngine, **flags
):
    """`start(**flags)` runs the allocator: by default in this process too."""
    # The engines share this process, and each request in flight holds a socket.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    async with contextlib.AsyncExitStack() as parts:
        options = REAL_TIMING | {"keeps_requests": False, "median_tokens": median_tokens}
        pool = [await parts.enter_async_context(make_engine(**options)) for _ in range(engines)]
        verifier = await parts.enter_async_context(FakeVerifier())
        verifier.calls = collections.deque(maxlen=0)
        flags |= {"engine": [engine.url for engine in pool], "verifier": [verifier.url]}
        api = await parts.enter_async_context(start(vocab_size=VOCAB_SIZE, **flags))
        yield TimedStack(api, pool)
