"""The rewards of `external` tasks. The caller posts them to any replica, which journals them."""

import asyncio
import contextlib
from collections import defaultdict

from vigor_allocator.concurrency import in_pieces, wait_at_most
from vigor_allocator.journal.records import CallerAnswer, Fault, Score, decode
from vigor_allocator.journal.recovery import PromptState
from vigor_allocator.journal.store import Journal, JournalUnavailable, Lease

_PAGE = 64
_POLL_S = 1.0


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
        batch, seen = (self._lease.id, self._lease.attempt), 0
        with self._journal.notifier.listen("owner", self._lease.id) as changed:
            while True:
                changed.clear()
                page: list[bytes] = []
                with contextlib.suppress(JournalUnavailable):
                    _, page = await self._journal.read(*batch, "answers", seen, _PAGE)
                seen += len(page)
                for entry in page:
                    async for answers in in_pieces(decode(entry, type=list[CallerAnswer])):
                        for answer in answers:
                            waiting = self._rewards[answer.prompt_id, answer.index]
                            if not waiting.done():
                                waiting.set_result(answer)
                if len(page) < _PAGE:
                    await wait_at_most(changed, _POLL_S)
