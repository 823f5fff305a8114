"""Applies the user's template and the model's chat template, and tokenizes once."""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.layouts import Messages
from vigor_trainer.data.rows import UnusableRow, column_name

_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def dress(prompt: str | Messages, cells: Mapping[str, Any], config: DataConfig) -> str | Messages:
    if isinstance(prompt, str):
        return _rewrite(prompt, cells, config)
    messages = list(prompt)
    last = max(i for i, message in enumerate(messages) if message["role"] == "user")
    content = _rewrite(messages[last]["content"], cells, config)
    messages[last] = {**messages[last], "content": content}
    if config.system_prompt is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.system_prompt})
    return messages


def _rewrite(text: str, cells: Mapping[str, Any], config: DataConfig) -> str:
    if config.template is not None:
        values = {"question": text, "problem": text, **cells, "prompt": text}
        # One pass and known names only, so `\boxed{}` and braces in the data stay as they are.
        filled = _PLACEHOLDER.sub(
            lambda found: str(values.get(column_name(found[1]), found[0])), config.template
        )
        if filled == config.template:
            raise UnusableRow("[data] template has no {prompt} or {column} to fill in")
        text = filled
    return f"{text}\n\n{config.instruction}" if config.instruction else text


def render(prompt: str | Messages, tokenizer: Any, config: DataConfig) -> tuple[str, list[int]]:
    """The text that the model sees, and its tokens."""
    if isinstance(prompt, str):
        text, add_special_tokens = prompt, True
    elif tokenizer.chat_template is None:
        text, add_special_tokens = "".join(m["content"] + "\n\n" for m in prompt), True
    else:
        # A chat template writes its own special tokens.
        text, add_special_tokens = _chat(prompt, tokenizer, config), False
    return text, list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _chat(messages: Messages, tokenizer: Any, config: DataConfig) -> str:
    options = {"add_generation_prompt": True, **config.chat_template_kwargs, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template(messages, **options))
    except TemplateError as error:
        raise UnusableRow(f"the chat template refuses it: {error}") from None
