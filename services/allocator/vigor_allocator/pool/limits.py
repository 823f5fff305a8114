"""What the pool's model can take."""

from dataclasses import dataclass
from typing import Self

from vigor_allocator.pool.engines.encoded_tokens import EncodedTokens
from vigor_allocator.pool.engines.info import EngineInfo

# SGLang ends a sequence 2 tokens short of its context, and wants a prompt to end 7 short of it.
_SGLANG_SEQUENCE_MARGIN = 2
_SGLANG_PROMPT_MARGIN = 7


@dataclass(frozen=True)
class ModelLimits:
    context_length: int
    sequence_tokens: int
    prompt_tokens: int
    vocab_size: int | None

    @classmethod
    def of(cls, engines: list[EngineInfo], vocab_size: int | None) -> Self:
        """The same for every engine, so that a rollout does not depend on where it runs."""
        context = min(engine.usable_context for engine in engines)
        sizes = [size for size in (vocab_size, *(e.vocab_size for e in engines)) if size]
        has_sglang = any(engine.kind == "sglang" for engine in engines)
        return cls(
            context_length=context,
            sequence_tokens=context - (_SGLANG_SEQUENCE_MARGIN if has_sglang else 0),
            prompt_tokens=context - (_SGLANG_PROMPT_MARGIN if has_sglang else 1),
            vocab_size=min(sizes, default=None),
        )

    def why_unusable(self, token_ids: EncodedTokens) -> str | None:
        if not token_ids:
            return "has no tokens"
        if len(token_ids) > self.prompt_tokens:
            return (
                f"is too long: it has {len(token_ids)} tokens, and a context of "
                f"{self.context_length} leaves room for {self.prompt_tokens}"
            )
        return self.why_unknown([token_ids.lowest, token_ids.highest])

    def why_unknown(self, token_ids: list[int]) -> str | None:
        """One token outside the vocabulary would kill an SGLang server."""
        for token in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token < (self.vocab_size or 2**31):
                size = f" of {self.vocab_size}" if self.vocab_size else ""
                return f"has the token id {token}, which is outside the vocabulary{size}"
        return None
