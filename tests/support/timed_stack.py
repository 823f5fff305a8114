"""An allocator in front of simulated engines with real timing, for benchmarks."""

import collections
import contextlib
import json
import resource
import time

from tests.support.allocators import allocator, batch_of
from tests.support.fake_verifier import FakeVerifier
from tests.support.simulated_engine import REAL_TIMING, SimulatedEngine
from tests.support.simulated_model import VOCAB_SIZE


class TimedStack:
    def __init__(self, api, engines):
        self.api, self.engines = api, engines

    @property
    def tokens(self):
        """Decoded so far, for cancelled requests too."""
        return sum(engine.stats()["tokens"] for engine in self.engines)

    async def run(self, prompts, step, **settings):
        """Submits a batch and reads all of it. Returns the seconds and the summary."""
        batch = batch_of(prompts, f"step{step}", step=step, **settings)
        for number, prompt in enumerate(batch["prompts"]):
            prompt["token_ids"] = [step, number, *range(1000, 1062)]
        began, tail = time.monotonic(), b""
        await self.api.submit(batch)
        async with self.api.stream("GET", f"/v1/batches/step{step}/groups") as reply:
            async for chunk in reply.aiter_raw():
                tail = (tail + chunk[-1000:])[-1000:]
        summary = json.loads(tail.splitlines()[-1])
        assert summary["status"] == "completed", summary
        return time.monotonic() - began, summary


@contextlib.asynccontextmanager
async def timed_stack(engines, median_tokens, start=allocator, **flags):
    """`start(**flags)` runs the allocator: by default in this process too."""
    # The engines share this process, and each request in flight holds a socket.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    async with contextlib.AsyncExitStack() as parts:
        options = REAL_TIMING | {"keeps_requests": False, "median_tokens": median_tokens}
        pool = [await parts.enter_async_context(SimulatedEngine(**options)) for _ in range(engines)]
        verifier = await parts.enter_async_context(FakeVerifier())
        verifier.calls = collections.deque(maxlen=0)
        flags |= {"engine": [engine.url for engine in pool], "verifier": [verifier.url]}
        api = await parts.enter_async_context(start(vocab_size=VOCAB_SIZE, **flags))
        yield TimedStack(api, pool)
