"""verl's agent loop worker, made to roll a training prompt out once each time that it is asked."""

import asyncio
import logging
from typing import Any

from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ

from vigor_integrations._allocation import RolledOut

logger = logging.getLogger(__name__)

Stored = RolledOut[list[str]]
"""The rollout is its keys in the TransferQueue."""


# Ray lets nothing inherit from an actor, only from the class that it was made of.
class RolloutWorker(AgentLoopWorkerTQ.__ray_actor_class__):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        # Inherited, this would travel with a copy of verl's class, and fail in its `super()`.
        super().__init__(*arguments, **keywords)
        self._held: dict[str, tuple[dict[str, Any], ...]] = {}

    async def hold(self, prompts: Any) -> None:
        """verl's own code unpacks the rows and their sampling settings, for `_run_prompt`."""
        self._held.clear()
        await self.generate_sequences(prompts)
        await asyncio.gather(*self.background_tasks)

    async def roll_out(self, uid: str, number: int) -> Stored:
        prompt, sampling, trajectory = self._held[uid]
        try:
            stored: Stored = await self._run_agent_loop(
                dict(sampling), trajectory=trajectory, trace=False, session_id=number, **prompt
            )
        except Exception:
            # As in verl, a prompt that fails does not end the run.
            logger.exception("rollout %d of prompt %s failed", number, uid)
            return [], None, {}
        return stored

    async def _run_prompt(
        self,
        prompt: dict[str, Any],
        sampling: dict[str, Any],
        trajectory: dict[str, Any],
        trace: bool = False,
    ) -> None:
        if trajectory["validate"]:
            await super()._run_prompt(prompt, sampling, trajectory, trace)
        else:
            self._held[prompt["uid"]] = (prompt, sampling, trajectory)

    async def _agent_loop_postprocess(self, output: Any, validate: bool, **row: Any) -> Stored:
        """verl scores and stores the outputs here, and returns nothing."""
        await super()._agent_loop_postprocess(output, validate, **row)
        outputs = output if isinstance(output, list) else [output]
        keys = [f"{row['uid']}_{row['session_id']}_{place}" for place in range(len(outputs))]
        if not outputs:
            return keys, None, {}
        last = outputs[-1]
        return keys, last.reward_score, last.extra_fields.get("reward_extra_info") or {}
