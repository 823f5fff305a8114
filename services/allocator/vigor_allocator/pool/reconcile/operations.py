"""The loading phase of an operation: every engine that it concerns has been drained."""

import asyncio
import contextlib

from vigor_allocator.pool.engines.detect import difference
from vigor_allocator.pool.engines.http import EngineFault
from vigor_allocator.pool.engines.vocabulary import configured_vocab_size
from vigor_allocator.pool.limits import ModelLimits
from vigor_allocator.pool.reconcile.hands import Hands, Lead, Unfit
from vigor_allocator.pool.reconcile.health import admit, restore
from vigor_allocator.pool.reconcile.push import Push
from vigor_allocator.pool.shared.state import Member, Operation, Outcome, State, Weights
from vigor_proto.policy import Broadcast

_FINGERPRINT_TOKENS = list(range(10, 26))


class Loading:
    def __init__(self, lead: Lead, operation: Operation, is_resumed: bool) -> None:
        self._lead = lead
        self._operation = operation
        self._is_resumed = is_resumed
        """Another replica began it, or this one before an error."""
        self._engines: list[Hands] = []
        self._faults: dict[str, EngineFault] = {}

    async def run(self) -> Outcome:
        state, kind = self._lead.state, self._operation.kind
        members = state.in_state("joining", "updating", "asleep", "out")
        await asyncio.gather(*(self._reach(id, member) for id, member in members.items()))
        if kind == "sleep":
            return await self._sleep()
        if kind == "update":
            assert self._operation.weights is not None
            return await self._update(self._operation.weights)
        if kind == "repeat" and not state.policy.path:
            push = Push(self._lead, state.policy, self._engines)
            await push.declare()
            self._faults |= push.faults
        await self._restore([x for x in self._engines if x.id not in self._faults])
        return await self._finish(None)

    async def _reach(self, id: str, member: Member) -> None:
        try:
            hands = await self._lead.reach(id, member)
            await hands.introduce()
            # Two that are both new to the pool have not been compared yet.
            for other in self._engines:
                if reason := difference(hands.adapter.info, other.adapter.info):
                    raise Unfit(reason)
            self._engines.append(hands)
        except EngineFault as fault:
            self._faults[id] = fault

    async def _update(self, weights: Weights) -> Outcome:
        push = Push(self._lead, weights, self._engines)
        outcome = await self._objection(weights) or await self._push(push, weights)
        if outcome is None:
            return await self._finish(None, weights)
        # An engine that was rolled back or left alone goes on with the old policy.
        old = self._lead.state.policy
        await self._restore([hands for hands in self._engines if hands.holds(old)])
        return await self._finish(outcome)

    async def _objection(self, weights: Weights) -> Outcome | None:
        """What is wrong with the update, before any engine is touched."""
        if not self._engines:
            refused = any(not fault.is_silence for fault in self._faults.values())
            return Outcome(409 if refused else 503, f"no engine can be updated{self._causes()}")
        if size := await asyncio.to_thread(configured_vocab_size, weights.path):
            await self._lead.update(lambda s: setattr(s, "vocab_size", s.vocab_size or size))
        vocab_size = self._lead.connections.settings.vocab_size or self._lead.state.vocab_size
        limits = ModelLimits.of([hands.adapter.info for hands in self._engines], vocab_size)
        if weights.canary and (problem := limits.why_unusable(weights.canary.token_ids)):
            return Outcome(422, f"canary.token_ids: the canary {problem}")
        if (broadcast := self._broadcast()) and not self._is_resumed:
            able = {hands.id for hands in self._engines if hands.adapter.info.kind != "builtin"}
            for id in (id for group in broadcast.groups for id in group.engines):
                if id not in able:
                    detail = f"broadcast: engine {id} cannot take part, or is named twice"
                    return Outcome(409, detail + self._causes())
                able.remove(id)
        return None

    def _broadcast(self) -> Broadcast | None:
        text = self._operation.broadcast
        return Broadcast.model_validate_json(text) if text else None

    async def _push(self, push: Push, weights: Weights) -> Outcome | None:
        broadcast = self._broadcast()
        # A broadcast cannot be taken up halfway, since nothing says how far the trainer got.
        if broadcast and not self._is_resumed:
            await push.receive(broadcast)
        if weights.path:
            await push.load(weights.path)
        elif not broadcast:
            await push.declare()
        self._faults |= push.faults
        if push.has_taken:
            return None
        detail = f"no engine took version {weights.version}"
        if not push.faults:
            return Outcome(409, f"{detail}: the broadcast was interrupted; send it again")
        is_passing = not broadcast and all(fault.is_silence for fault in push.faults.values())
        return Outcome(503 if is_passing else 422, detail + self._causes())

    async def _sleep(self) -> Outcome:
        policy = self._lead.state.policy

        async def sleep(hands: Hands) -> None:
            try:
                if hands.label is None:
                    raise Unfit("it has no /sleep; start vLLM with VLLM_SERVER_DEV_MODE=1")
                if not hands.is_asleep:
                    # Some set-ups wake with their weights gone, and answer 200 all the same.
                    is_sound = hands.holds(policy) and not policy.canary
                    await hands.sleep(
                        await hands.fingerprint(_FINGERPRINT_TOKENS) if is_sound else None
                    )
            except EngineFault as fault:
                self._faults[hands.id] = fault
                with contextlib.suppress(EngineFault):
                    await hands.adapter.resume()

        await asyncio.gather(*map(sleep, self._engines))
        if any(hands.id in self._faults for hands in self._engines):
            outcome = Outcome(409, f"an engine cannot sleep{self._causes()}")
            await self._restore(self._engines)
            return await self._finish(outcome)

        def change(state: State) -> None:
            for id, member in state.members.items():
                fault = self._faults.get(id)
                if fault or any(hands.id == id for hands in self._engines):
                    member.move("out" if fault else "asleep", str(fault) if fault else None)
            state.asleep = True
            self._end(state, Outcome())

        await self._lead.update(change)
        return Outcome()

    async def _restore(self, engines: list[Hands]) -> None:
        async def restore_one(hands: Hands) -> None:
            try:
                await restore(self._lead, hands)
                self._faults.pop(hands.id, None)
            except EngineFault as fault:
                self._faults[hands.id] = fault

        await asyncio.gather(*map(restore_one, engines))

    async def _finish(self, failure: Outcome | None, new: Weights | None = None) -> Outcome:
        """Commits the policy and re-admits the engines in one step."""

        def change(state: State) -> Outcome:
            state.policy, state.asleep = new or state.policy, False
            for hands in self._engines:
                if hands.id not in self._faults:
                    admit(state, hands.id)
            for id, member in state.members.items():
                if fault := self._faults.get(id):
                    member.expel(fault)
                elif member.state in ("updating", "asleep"):
                    member.move("out", f"it was not given policy version {state.policy.version}")
            outcome = failure or Outcome()
            if not failure and not state.in_state("ready"):
                outcome = Outcome(503, state.why_unready() or "")
            self._end(state, outcome)
            return outcome

        return await self._lead.update(change)

    def _end(self, state: State, outcome: Outcome) -> None:
        # A write whose answer was lost is repeated, and by then the next operation may be pending.
        if state.operation and state.operation.id == self._operation.id:
            state.finish(outcome)

    def _causes(self) -> str:
        members = self._lead.state.members
        causes = [f"{members[id].url}: {f}" for id, f in self._faults.items() if id in members]
        return ": " + "; ".join(causes[:3]) if causes else ""
