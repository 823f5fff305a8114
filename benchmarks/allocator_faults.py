"""200 batches under kills, pauses and pushes, each compared with its undisturbed twin; and how long
a takeover takes with the default lease. The engines are simulated; everything else is real."""

import argparse
import sys
import tempfile
import time
from functools import partial

from tests.support.allocators import batch_of
from tests.support.fault_run import fault_run
from tests.support.processes import redis_server, vigor_server, wait_until
from vigor_client import Client


def takeover_s(folder: str) -> float:
    with redis_server(folder) as redis:
        replica = partial(vigor_server, "allocator", "--redis", redis.url, ready_path="/healthz")
        with replica() as owner, replica() as heir, Client(owner.url) as client:
            client.submit(batch_of(1, task={"type": "external"}))
            owner.kill()
            began = time.monotonic()
            wait_until(lambda: "took over" in heir.log(), "the takeover")
            return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"{'seconds to take over':22}{takeover_s(folder):6.1f}", flush=True)
        verifier = partial(vigor_server, "verifier", "--workers", 1)
        counts = fault_run(args.batches, args.seed, folder, verifier)
    for name, count in sorted(counts.items()):
        print(f"{name:22}{count:6}")
    sys.exit(bool(counts["changed"] or counts["wrong versions"] or counts["internal errors"]))


if __name__ == "__main__":
    main()
