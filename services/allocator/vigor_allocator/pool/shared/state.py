"""The pool's shared state, and its transitions. Pure: `view.py` stores and distributes it.

Only the leader moves an engine between states, and each move is one method of `PoolState`:

    add             a new engine is `joining`
    admit           it is `ready` once it holds the policy and fits the pool's model
    start_draining  `ready` and `asleep` engines are `updating` while an update or a sleep runs
    put_to_sleep    the engines that have freed their GPU memory are `asleep`
    take_out        it is `out` after a silence, a restart, or a failed load or check

An operation is `waiting` for pinned batches, then `draining` running requests, then `loading`.
"""

import hashlib
import secrets
from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec.structs import replace

from vigor_allocator.pool.engines.faults import EngineFault
from vigor_allocator.pool.engines.info import EngineInfo, incompatibility
from vigor_allocator.pool.engines.loaded import LoadedWeights

_OUTCOMES_KEPT = 64

AddedBy = Literal["flag", "api", "dns"]
EngineState = Literal["joining", "ready", "updating", "asleep", "out"]


def new_token() -> str:
    return secrets.token_hex(8)


def engine_id(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:12]


class LogprobCheck(msgspec.Struct):
    """Tokens, and the logprobs that the right weights give them. The fields are `Canary`'s."""

    token_ids: list[int]
    logprobs: list[float]
    tolerance: float
    mean_tolerance: float | None = None
    must_change: bool = False


class Weights(msgspec.Struct):
    """One version of the policy. Most fields come from its `PUT`."""

    id: str = "launch"
    origin: Literal["launch", "adopted", "put"] = "launch"
    """Before any `PUT`, the policy is what the engines were started with (`launch`), or the
    version that an earlier allocator left on them (`adopted`)."""
    version: int = 0
    path: str | None = None
    adapter: str | None = None
    run: str | None = None
    is_probe: bool = False
    canary: LogprobCheck | None = None
    vocab_size: int | None = None
    """From the config in `path`, if the allocator can see it."""
    is_labelled_by_caller: bool = False
    """The caller set the new label on some engines itself, so it has not updated the others."""
    request: str = ""
    """The hash of the `PUT`, to recognise a repeat."""
    model: EngineInfo | None = None
    """An engine that has taken this run's weights. No engine with another model is given them."""


class EngineRecord(msgspec.Struct):
    url: str
    added_by: AddedBy = msgspec.field(name="source")
    state: EngineState = "joining"
    epoch: str = msgspec.field(default_factory=new_token)
    """Changes with `state`. Each replica reports the last epoch that it has acted on."""
    reason: str | None = None
    obstacle: Literal["silence", "refusal", "weights"] | None = None
    """Why it is not in: it does not answer, it rejects the API key, or it lacks the policy."""
    info: EngineInfo | None = None
    last_loaded: LoadedWeights | None = None
    is_verified: bool = False
    """Whether it still holds `last_loaded`. False from the start of a load, or after a restart."""
    fingerprint: LogprobCheck | None = msgspec.field(default=None, name="before_sleep")
    """Its own logprobs under `last_loaded`, taken before a sleep or a risky load. They stand in
    for the canary of a policy that has none."""
    group: str | None = None
    """The broadcast group that it has joined."""

    @property
    def weights(self) -> LoadedWeights | None:
        """What the engine holds, if that is known. Never None while it is ready."""
        return self.last_loaded if self.is_verified else None

    def holds(self, weights: Weights) -> bool:
        return self.weights is not None and self.weights.id == weights.id

    def move(self, state: EngineState, reason: str | None = None) -> None:
        if state != self.state:
            self.epoch = new_token()
        self.state, self.reason, self.obstacle = state, reason, None


class Operation(msgspec.Struct):
    """A request that concerns every engine. The leader carries out one at a time."""

    kind: Literal["update", "repeat", "sleep", "wake"]
    """`repeat` is the current policy's `PUT` sent again. It leaves the ready engines alone."""
    id: str = msgspec.field(default_factory=new_token)
    phase: Literal["waiting", "draining", "loading"] = "waiting"
    weights: Weights | None = None
    broadcast: str | None = None
    """A `Broadcast`, as JSON."""
    cancels_batches: bool = False

    @property
    def stops_generation(self) -> bool:
        return self.kind in ("update", "sleep")


class OperationOutcome(msgspec.Struct):
    """The HTTP answer for the operation's caller, who may be waiting on another replica."""

    status: int = 200
    detail: str = ""


class RunLease(msgspec.Struct):
    """A run counts as alive until `expires_at`, on the wall clock. `pool/runs.py` has the rules."""

    run: str
    expires_at: float
    owner: str | None = None
    is_assumed: bool = False
    """The run took no lease, and has only updated the policy."""


class PoolState(msgspec.Struct):
    policy: Weights = msgspec.field(default_factory=Weights)
    engines: dict[str, EngineRecord] = msgspec.field(default_factory=dict, name="members")
    pins: list[str] = []
    """The started batches that need the policy to stay as it is until they end."""
    asleep: bool = False
    operation: Operation | None = None
    outcomes: dict[str, OperationOutcome] = {}
    deleted_urls: list[str] = msgspec.field(default_factory=list, name="dismissed")
    """`--engine` URLs deleted through the API. They return when a replica starts with the flag."""
    lease: RunLease | None = None
    displaced: dict[str, int] = {}
    """The last version of each run from which another took the pool."""

    def in_state(self, *states: EngineState) -> dict[str, EngineRecord]:
        return {id: engine for id, engine in self.engines.items() if engine.state in states}

    def not_ready(self) -> dict[str, EngineRecord]:
        return self.in_state("joining", "updating", "asleep", "out")

    def serving(self) -> list[EngineInfo]:
        engines = self.in_state("ready", "updating", "asleep").values()
        return [engine.info for engine in engines if engine.info]

    def why_unready(self) -> str | None:
        if self.serving():
            return None
        if not self.engines:
            return "there are no engines: pass --engine, or POST one to /v1/engines"
        reasons = [f"{x.url}: {x.reason or x.state}" for x in self.engines.values()]
        return "no engine is ready: " + "; ".join(reasons[:3])

    def incompatibility(self, id: str, info: EngineInfo) -> str | None:
        """Why this engine cannot join those that are ready."""
        others = (engine.info for other, engine in self.in_state("ready").items() if other != id)
        return incompatibility(info, filter(None, others))

    def add(self, url: str, added_by: AddedBy) -> None:
        self.engines.setdefault(engine_id(url), EngineRecord(url, added_by))

    def remove(self, id: str) -> bool:
        engine = self.engines.pop(id, None)
        if engine and engine.added_by == "flag":
            self.deleted_urls.append(engine.url)
        return engine is not None

    def serve(self, policy: Weights) -> None:
        """Makes it the policy. If it is that already, what `admit` has added to it stays."""
        self.asleep = False
        if policy.id != self.policy.id:
            self.policy = policy

    def admit(self, id: str) -> None:
        """The only way to `ready`: the engine must hold the policy, and fit the pool."""
        engine = self.engines.get(id)
        if engine and engine.info and engine.holds(self.policy):
            reason = self.incompatibility(id, engine.info)
            engine.move("out" if reason else "ready", reason)
            if self.policy.origin == "put" and not (reason or self.policy.model):
                self.policy = replace(self.policy, model=engine.info)

    def take_out(self, id: str, fault: EngineFault) -> None:
        if not (engine := self.engines.get(id)):
            return
        # An engine that has never answered is probably still starting.
        engine.move("joining" if fault.is_silence and not engine.info else "out", str(fault))
        if fault.status in (401, 403):
            engine.obstacle = "refusal"
        elif fault.is_silence:
            engine.obstacle = "silence"
        elif not engine.holds(self.policy):
            engine.obstacle = "weights"

    def put_to_sleep(self, ids: Iterable[str]) -> None:
        self.asleep = True
        for id in self.engines.keys() & ids:
            self.engines[id].move("asleep")

    def is_changing(self) -> bool:
        """Whether an operation is pending, other than an update whose version is the policy already
        and that only waits for its slower engines."""
        weights = self.operation and self.operation.weights
        return self.operation is not None and not (weights and weights.id == self.policy.id)

    def may_drain(self) -> bool:
        """Whether the operation has no more batches to wait for."""
        operation = self.operation
        if operation is None or operation.cancels_batches:
            return False
        if not (self.pins and operation.stops_generation and operation.phase == "waiting"):
            return True
        # If no engine can get the pinned version back, waiting for its batches would deadlock.
        lacks_weights = any(engine.obstacle == "weights" for engine in self.engines.values())
        return lacks_weights and not self.in_state("ready")

    def start_draining(self) -> Operation | None:
        """Closes the engines to new requests, if the operation may start."""
        operation = self.operation
        if operation is None or not self.may_drain():
            return None
        if operation.phase == "waiting":
            operation.phase = "draining"
        if operation.stops_generation and self.is_changing():
            for engine in self.in_state("ready", "asleep").values():
                engine.move("updating")
        return operation

    def start_loading(self) -> None:
        if self.operation:
            self.operation.phase = "loading"

    def finish(self, operation: Operation, outcome: OperationOutcome) -> None:
        # A write whose answer was lost is repeated, and by then the next operation may be pending.
        if self.operation and self.operation.id == operation.id:
            self.operation = None
            self.outcomes[operation.id] = outcome
            self.outcomes = dict(list(self.outcomes.items())[-_OUTCOMES_KEPT:])


class ReplicaReport(msgspec.Struct):
    """What a replica tells the others with each heartbeat."""

    running: dict[str, tuple[str, int]] = {}
    """For each engine: the epoch that the replica has seen, and its requests still open."""
    flagged: list[str] = []
    """The URLs in its `--engine` flags."""
