"""The rewards of `external` tasks. The caller posts them to any replica, which journals them."""

import asyncio
from collections import defaultdict

from vigor_allocator.concurrency import in_chunks
from vigor_allocator.journal.records import CallerAnswer, Fault, Score, decode
from vigor_allocator.journal.recovery import PromptState, follow
from vigor_allocator.journal.store import Journal, Lease


class CallerRewards:
    def __init__(self, journal: Journal, lease: Lease) -> None:
        self._journal = journal
        self._lease = lease
        # After a takeover, an answer may be read before its slot waits for it.
        self._rewards = defaultdict[tuple[str, int], asyncio.Future[CallerAnswer]](asyncio.Future)

    async def wait(self, prompt: PromptState, index: int) -> Score | Fault:
        try:
            answer = await self._rewards[prompt.stored.id, index]
        finally:
            del self._rewards[prompt.stored.id, index]
        if answer.reward is None:
            return Fault(prompt.number, index, f"the caller gave no reward for rollout {index}")
        return Score(prompt.number, index, answer.reward, None, None, answer.rewards, answer.detail)

    async def run(self) -> None:
        """Follows the `answers` log. A slot's first answer stands."""
        async for entry in follow(self._journal, self._lease, "answers"):
            async for answers in in_chunks(decode(entry, type=list[CallerAnswer])):
                for answer in answers:
                    waiting = self._rewards[answer.prompt_id, answer.index]
                    if not waiting.done():
                        waiting.set_result(answer)
