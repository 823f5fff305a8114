"""What verl's Ray workers import in its adapter's tests."""

from tests.support.stacks import Model


class EngineClient(Model):
    async def generate(self, request_id, *, prompt_ids, sampling_params, **_):
        from verl.workers.rollout.replica import TokenOutput

        if "broken" in self.tokenizer.decode(prompt_ids) and self._breaks():
            raise RuntimeError("the engine refused")
        _, token_ids = await self.answer(prompt_ids)
        return TokenOutput(
            token_ids=token_ids,
            log_probs=[-1 - sampling_params["temperature"]] * len(token_ids),
            extra_fields={"min_global_steps": 6, "max_global_steps": 6},
        )

    def _breaks(self):
        """Every other time, so that a failed prompt also has rollouts that did not fail."""
        self._broke = not getattr(self, "_broke", False)
        return self._broke


def says_yes(solution_str, ground_truth, **_):
    return float(solution_str == ground_truth)
