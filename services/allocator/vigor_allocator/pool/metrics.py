"""The pool's Prometheus counters and histograms."""

from functools import partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from vigor_allocator.pool.engines.faults import Cause

NAMESPACE = "vigor_allocator"
_SECONDS = (0.001, 0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class PoolMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, namespace=NAMESPACE, registry=registry)
        seconds = partial(Histogram, namespace=NAMESPACE, registry=registry, buckets=_SECONDS)
        self.failures = counter("engine_failures", "Generations that failed, by cause", ["cause"])
        self.interruptions = counter("interruptions", "Rollouts cut short, to go on from there")
        self.updates = counter("policy_updates", "Policy updates", ["result"])
        self.update_seconds = seconds(
            "policy_update_seconds", "A policy update's phases", ["phase"]
        )
        waits = seconds("queue_wait_seconds", "A rollout's wait for an engine", ["priority"])
        self.waits = {True: waits.labels("needed"), False: waits.labels("guessed")}
        # A series that appears only with its first event hides that event from `rate`.
        for cause in get_args(Cause):
            self.failures.labels(cause)
        for result in ("ok", "failed"):
            self.updates.labels(result)
