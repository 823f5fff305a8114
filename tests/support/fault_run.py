"""Runs batches through the SDK while real processes are killed and paused.

Each batch is first run undisturbed. Its twin must then come back with the very same groups.
"""

import collections
import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.allocators import batch_of
from tests.support.processes import redis_server, vigor_server
from tests.support.simulated_engine import ANSWER, TASK, simulated_engine_process
from vigor_client import Client

LEASE_S = 1
AT_ONCE = 5
FAULTS = [
    ("allocators", "kill"),
    ("allocators", "pause"),
    ("redis", "kill"),
    ("engines", "kill"),
    ("verifiers", "kill"),
    ("engines", "pause"),
    ("verifiers", "pause"),
    ("allocators", "terminate"),
]
STRATEGIES = [{"name": "vigor"}] * 3 + [{"name": "reinforce_ada"}, {"name": "dapo", "rollouts": 4}]


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, make_verifier):
        super().__init__()
        self._folder, self._make_verifier = folder, make_verifier

    def start(self):
        durable = ("--appendonly", "yes", "--appendfsync", "always")
        self.redis = [self.enter_context(redis_server(self._folder, *durable))]
        self.engines = [
            self.enter_context(simulated_engine_process(dialect, step_ms=3))
            for dialect in ("vllm", "sglang")
        ]
        self.verifiers = [self.enter_context(self._make_verifier()) for _ in range(2)]
        flags = ["--redis", self.redis[0].url, "--lease-s", LEASE_S, "--vocab-size", 50_000]
        for flag, servers in (("--engine", self.engines), ("--verifier", self.verifiers)):
            flags += [part for server in servers for part in (flag, server.url)]
        self.allocators = [self.enter_context(vigor_server("allocator", *flags)) for _ in range(2)]
        urls = [server.url for server in self.allocators]
        # A batch starts on the first replica that its client names.
        self.clients = [self.enter_context(Client(u, patience_s=300)) for u in (urls, urls[::-1])]
        # With a path, an engine that restarts can be given its weights again.
        self.clients[0].set_policy({"version": 1, "path": "/models/1"})

    def strike(self, kind, blow, rng):
        victim = rng.choice(getattr(self, kind))
        if blow == "pause":
            victim.signal(signal.SIGSTOP)
            time.sleep(rng.uniform(1.2, 2.5) * LEASE_S)
            victim.signal(signal.SIGCONT)
            return
        if blow == "terminate":
            victim.signal(signal.SIGTERM)
            victim.process.wait(120)
        victim.kill()
        victim.start()

    def logged(self, message):
        return sum(server.log().count(message) for server in self.allocators)


def make_batch(number, name):
    task = {"type": "external"} if number % 7 == 3 else TASK
    strategy = STRATEGIES[number % len(STRATEGIES)]
    batch = batch_of(6, f"{name}{number}", task, step=number, strategy=strategy)
    for prompt in batch["prompts"]:
        prompt["token_ids"].append(number)
    batch["prompts"][0] |= {"token_ids": None, "text": f"question {number}"}
    return batch


def read(client, batch, under_way):
    """The groups by prompt. The SDK itself refuses a gap or a repeat in `seq`."""

    def rewards(requests):
        return [request.text.endswith(f"{{{ANSWER}}}") for request in requests]

    groups = []
    try:
        with client.stream(batch, rewards) as stream:
            for group in stream:
                under_way.set()
                groups.append(group.model_dump(exclude={"seq"}))
    finally:
        under_way.set()
    return sorted(groups, key=lambda group: group["prompt_id"]), stream.summary.rollouts


def fault_run(batches, seed, folder, make_verifier):
    """Returns counts. `changed` is of the batches that differ from their twin."""
    rng, counts = random.Random(seed), collections.Counter(changed=0)
    faults = itertools.chain.from_iterable(
        rng.sample(FAULTS, len(FAULTS)) for _ in itertools.count()
    )
    with ThreadPoolExecutor(AT_ONCE) as readers, Cluster(folder, make_verifier) as cluster:
        cluster.start()

        def begin(numbers, name, under_way):
            return [
                readers.submit(read, cluster.clients[n % 2], make_batch(n, name), under_way)
                for n in numbers
            ]

        twins = [twin.result() for twin in begin(range(batches), "twin", threading.Event())]
        for first in range(0, batches, AT_ONCE):
            numbers, under_way = range(batches)[first : first + AT_ONCE], threading.Event()
            runs = begin(numbers, "struck", under_way)
            assert under_way.wait(300)
            kind, blow = next(faults)
            counts[f"{blow} {kind}"] += 1
            counts["open when struck"] += sum(not run.done() for run in runs)
            cluster.strike(kind, blow, rng)
            for number, run in zip(numbers, runs, strict=True):
                counts["batches"] += 1
                counts["changed"] += run.result(300) != twins[number]
        counts["takeovers"] = cluster.logged('"took over"')
        counts["internal errors"] = cluster.logged("internal error")
    return counts
