"""Runs batches through the SDK while real processes are killed and paused, and weights pushed.

Each batch is first run undisturbed. Its twin must then come back with the very same groups. The
simulated engines' tokens do not depend on the weights here, but their logprobs do: each must be
that of the version which its span names. One batch in five has episodes of an agent.
"""

import collections
import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

from tests.support.allocators import batch_of
from tests.support.processes import redis_server, vigor_server
from tests.support.simulated_agents import save_simulated_tokenizer, simulated_agents
from tests.support.simulated_engine import ANSWER, TASK, simulated_engine_process
from tests.support.simulated_model import mislabelled_tokens
from vigor_client import Client
from vigor_proto.rollout import Trajectory

LEASE_S = 1
AT_ONCE = 5
PUSH_PAUSE_S = 0.1
OF_THE_WEIGHTS = {"logprobs", "spans", "policy_version", "newest_policy_version"}
FAULTS = [
    ("allocators", "kill"),
    ("allocators", "pause"),
    ("redis", "kill"),
    ("engines", "kill"),
    ("verifiers", "kill"),
    ("engines", "pause"),
    ("verifiers", "pause"),
    ("allocators", "terminate"),
    ("agents", "kill"),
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
            self.enter_context(simulated_engine_process(dialect, step_ms=3, seeds_by_weights=False))
            for dialect in ("vllm", "sglang")
        ]
        self.verifiers = [self.enter_context(self._make_verifier()) for _ in range(2)]
        flags = ["--redis", self.redis[0].url, "--lease-s", LEASE_S, "--vocab-size", 50_000]
        flags += ["--episode-lease-s", 3]
        for flag, servers in (("--engine", self.engines), ("--verifier", self.verifiers)):
            flags += [part for server in servers for part in (flag, server.url)]
        self.allocators = [self.enter_context(vigor_server("allocator", *flags)) for _ in range(2)]
        tokenizer = save_simulated_tokenizer(self._folder)
        self.agents = [
            self.enter_context(simulated_agents(tokenizer, self.allocators, "--workers", 1))
            for _ in range(2)
        ]
        urls = [server.url for server in self.allocators]
        # A batch starts on the first replica that its client names.
        self.clients = [self.enter_context(Client(u, patience_s=300)) for u in (urls, urls[::-1])]
        self.version = 0
        self.push()

    def push(self):
        self.version += 1
        # With a path, an engine that restarts can be given its weights again.
        update = {"version": self.version, "path": weights_of(self.version)}
        self.clients[self.version % 2].set_policy(update)

    def push_until_done(self, runs):
        while wait(runs, timeout=PUSH_PAUSE_S).not_done:
            self.push()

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


def weights_of(version):
    return f"/models/{version}"


def is_pinned(number):
    """Of the batches that run together, all are pinned, or one is, or none is."""
    return [True, number % AT_ONCE == 0, False, False][number // AT_ONCE % 4]


def make_batch(number, name):
    task = {"type": "external"} if number % 7 == 3 else TASK
    strategy = STRATEGIES[number % len(STRATEGIES)]
    batch = batch_of(6, f"{name}{number}", task, step=number, strategy=strategy)
    batch["pin_policy"] = is_pinned(number)
    for prompt in batch["prompts"]:
        prompt["token_ids"].append(number)
    batch["prompts"][0] |= {"token_ids": None, "text": f"question {number}"}
    if number % AT_ONCE == 1:
        agent = {"name": "agent", "data": {"turns": 3}, "side_effects": number % 2 == 0}
        for prompt in batch["prompts"][:3]:
            prompt |= {"token_ids": None, "text": prompt["id"], "agent": agent}
    return batch


def read(client, batch, under_way):
    """The groups by prompt, and the total. The SDK itself refuses a gap or a repeat in `seq`."""

    def rewards(requests):
        return [request.text.endswith(f"{{{ANSWER}}}") for request in requests]

    groups = []
    try:
        with client.stream(batch, rewards) as stream:
            for group in stream:
                under_way.set()
                groups.append(group)
    finally:
        under_way.set()
    return sorted(groups, key=lambda group: group.prompt_id), stream.summary.rollouts


def but_for_the_weights(groups, total):
    exclude = {"seq": True, "rollouts": {"__all__": OF_THE_WEIGHTS}}
    return [group.model_dump(exclude=exclude) for group in groups], total


def replies(rollout):
    """What was sampled in each turn. A rollout that is no episode has one."""
    for is_sampled, spans in itertools.groupby(rollout.spans, lambda span: span.is_sampled):
        if is_sampled:
            yield Trajectory(spans=list(spans), text="", finish_reason="stop")


def count_versions(counts, groups, pinned):
    whole = [rollout for group in groups for rollout in group.rollouts]
    counts["rollouts"] += len(whole)
    counts["episodes"] += sum(bool(rollout.turns) for rollout in whole)
    rollouts = [reply for rollout in whole for reply in replies(rollout)]
    versions = [[span.policy_version for span in rollout.spans] for rollout in rollouts]
    counts["cut by a push"] += sum(len(each) > 1 for each in versions)
    counts["wrong versions"] += (
        sum(mislabelled_tokens(rollout, weights_of) for rollout in rollouts)
        + sum(each != sorted(set(each)) for each in versions)
        + (pinned and len(set(itertools.chain(*versions))) > 1)
    )


def fault_run(batches, seed, folder, make_verifier):
    """Returns counts. `changed` is of the batches that differ from their twin."""
    rng, counts = random.Random(seed), collections.Counter(changed=0)
    faults = itertools.chain.from_iterable(
        rng.sample(FAULTS, len(FAULTS)) for _ in itertools.count()
    )
    with ThreadPoolExecutor(AT_ONCE + 1) as threads, Cluster(folder, make_verifier) as cluster:
        cluster.start()

        def begin(numbers, name, under_way):
            return [
                threads.submit(read, cluster.clients[n % 2], make_batch(n, name), under_way)
                for n in numbers
            ]

        undisturbed = begin(range(batches), "twin", threading.Event())
        twins = [but_for_the_weights(*twin.result()) for twin in undisturbed]
        for first in range(0, batches, AT_ONCE):
            numbers, under_way = range(batches)[first : first + AT_ONCE], threading.Event()
            runs = begin(numbers, "struck", under_way)
            pushing = threads.submit(cluster.push_until_done, runs)
            assert under_way.wait(300)
            kind, blow = next(faults)
            counts[f"{blow} {kind}"] += 1
            counts["open when struck"] += sum(not run.done() for run in runs)
            cluster.strike(kind, blow, rng)
            for number, run in zip(numbers, runs, strict=True):
                counts["batches"] += 1
                groups, total = run.result(300)
                counts["changed"] += but_for_the_weights(groups, total) != twins[number]
                count_versions(counts, groups, is_pinned(number))
            pushing.result(300)
        counts["pushes"] = cluster.version - 1
        counts["takeovers"] = cluster.logged('"took over"')
        counts["internal errors"] = cluster.logged("internal error")
    return counts
