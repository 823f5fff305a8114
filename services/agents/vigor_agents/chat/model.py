"""Everything that the service knows of the model: how to write to it, and how to read it."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.utils import cached_file

from vigor_agents.chat.history import PastTurn
from vigor_agents.chat.messages import ChatReply, ChatRequest
from vigor_agents.chat.parsing import ReplyParser
from vigor_agents.chat.rendering import TurnRenderer
from vigor_proto.episodes import TokenizerSample, TurnReply
from vigor_proto.errors import VigorError, first_line

_SAMPLE_TEXT = "Tokenizers differ: 12345 naïve 答案, snake_case();\n    done."
_OPENING_TOKENS = 64


class ChatModel:
    def __init__(
        self,
        tokenizer: Any,
        eos_ids: list[int],
        template_options: dict[str, Any],
        response_template: dict[str, Any] | None = None,
    ) -> None:
        self.renderer = TurnRenderer(tokenizer, eos_ids, template_options)
        own = response_template or getattr(tokenizer, "response_template", None)
        self.parser = ReplyParser(self.renderer, own)
        self.sample = TokenizerSample(
            text=_SAMPLE_TEXT, token_ids=self.renderer.encode(_SAMPLE_TEXT)
        )

    def read(
        self, request: ChatRequest, parent: PastTurn | None, context_ids: list[int], turn: TurnReply
    ) -> PastTurn:
        decode, opening_ids = self.renderer.decode, context_ids[-_OPENING_TOKENS:]
        # Decoded alone, a reply would lose its leading space under SentencePiece.
        opening = decode(opening_ids)
        text = decode(opening_ids + turn.token_ids)[len(opening) :]
        ends = [(text.find(stop), stop) for stop in request.stop if stop in text]
        end, stop = min(ends, default=(len(text), None))
        # The prefill is no part of the reply, though a model's own template would add it.
        opening = "" if request.prefill else opening
        message = self.parser.parse(text[:end], opening, request, turn.id)
        is_cut_off = turn.finish_reason == "length"
        earlier = parent.reply.input_tokens + parent.reply.output_tokens if parent else 0
        input_tokens = earlier + len(context_ids)
        reply = ChatReply(turn.id, message, is_cut_off, stop, input_tokens, len(turn.token_ids))
        reasoning = parent.reasoning_in_context if parent else ()
        if message.reasoning:
            reasoning = (*reasoning, message.reasoning)
        return PastTurn(reply, turn.token_ids[-1] if turn.token_ids else None, reasoning)


def load_chat_model(
    model: str,
    *,
    trust_remote_code: bool,
    chat_template: Path | None,
    template_options: dict[str, Any],
    response_template: Path | None,
) -> ChatModel:
    try:
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        if chat_template:
            tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
        if not tokenizer.chat_template:
            raise VigorError(f"{model} has no chat template; give one with --chat-template")
        if not tokenizer.is_fast:
            raise VigorError(f"{model} has no fast tokenizer, which agents need")
        eos_ids = _eos_ids(model, tokenizer.eos_token_id)
        own = json.loads(response_template.read_bytes()) if response_template else None
        return ChatModel(tokenizer, eos_ids, template_options, own)
    except (OSError, ValueError) as error:
        raise VigorError(f"cannot load the tokenizer of {model}: {first_line(error)}") from None


def _eos_ids(model: str, tokenizers_own: int | None) -> list[int]:
    """Engines stop at those of the generation config too."""
    name = "generation_config.json"
    path = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    listed = json.loads(Path(path).read_bytes()).get("eos_token_id") if path else None
    found = [tokenizers_own, *(listed if isinstance(listed, list) else [listed])]
    return list(dict.fromkeys(token for token in found if token is not None))
