"""Writes the text that the model sees, with the user's template and then the chat template."""

import re
from typing import Any, NamedTuple

from vigor_trainer.data.chat_template import ChatTemplate
from vigor_trainer.data.config import TEMPLATE_FIELD, DataConfig
from vigor_trainer.data.messages import Messages, last_user_turn, user_turn, with_last_user_text
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.rows import Cells, UnusableRow, column_name, first_filled, structured, table

_SYSTEM_COLUMNS = ("system", "system_prompt")
_WORDS = re.compile(r"[^\W\d]{2,} [^\W\d]+ [^\W\d]{2,}")
_AS_QUESTION = 'for the chat template, set [data] columns = { question = "prompt" }'


class Rendered(NamedTuple):
    prompt: str | Messages
    """With the user's template, instruction and system prompt, and before the chat template."""
    text: str
    has_template: bool
    """A chat template writes its own special tokens, so the tokenizer must add none."""
    row_options: dict[str, Any] | None = None
    """What the row itself gave the chat template."""


class Renderer:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self._config = config
        has_one = tokenizer.chat_template is not None
        self.chat = ChatTemplate(tokenizer, config.chat_template_kwargs) if has_one else None

    def render(self, problem: DatasetProblem) -> Rendered:
        """Adds to the problem's remarks whatever could not be applied."""
        prompt, cells, config = problem.prompt, problem.cells, self._config
        if config.is_for_agent and first_filled(cells, ["chat_template_kwargs"]):
            problem.remarks.append("without its chat_template_kwargs, unless the agent sends them")
        if config.is_for_agent and isinstance(prompt, str):
            if not (prompt or config.instruction):
                system = _system_of(cells) or config.system_prompt
                opening = [] if system is None else [{"role": "system", "content": system}]
                return Rendered(opening, "", True)
            if self.chat and self.chat.is_applied_to(prompt):
                raise UnusableRow("a prompt with its chat template, where an agent needs messages")
            prompt = user_turn(prompt)
        if isinstance(prompt, str):
            has_template = bool(self.chat and self.chat.is_applied_to(prompt))
            if has_template or not _system_of(cells):
                problem.remarks += self._remarks_on_string(problem, prompt, has_template)
                prompt = _rewrite(prompt, cells, config)
                return Rendered(prompt, prompt, has_template)
            prompt = user_turn(prompt)
        messages = _with_user_settings(prompt, cells, config)
        if self.chat is None:
            problem.remarks.append("as plain text, since the model has no chat template")
            text = "\n\n".join(message["content"] for message in messages)
            is_prefilled = messages[-1]["role"] == "assistant"
            return Rendered(messages, text if is_prefilled else text + "\n\n", False)
        text = self.chat.render(messages, options := _row_options(problem))
        if messages[0]["role"] == "system":
            system = messages[0]["content"]
            if system.strip() not in text:
                problem.remarks.append("without its system message, which the chat template drops")
            elif config.system_prompt not in (None, system):
                problem.remarks.append(
                    "with its own system message in place of [data] system_prompt"
                )
        return Rendered(messages, text, True, options)

    def _remarks_on_string(
        self, problem: DatasetProblem, prompt: str, has_template: bool
    ) -> list[str]:
        config = self._config
        has_system = config.system_prompt is not None or _system_of(problem.cells)
        if has_template:
            if config.instruction or config.template:
                raise UnusableRow(
                    "a prompt that already has its chat template, so [data] instruction or "
                    "template would land in the reply"
                )
            why = "without the system prompt, since its prompt already has the chat template"
            return [why] if has_system else []
        if has_system:
            return [f"without [data] system_prompt, since a string goes as it is; {_AS_QUESTION}"]
        is_meant = config.template or "prompt" in config.columns or not self.chat
        if not is_meant and prompt.endswith(("?", ".")) and _WORDS.search(prompt):
            return [f"as a bare question, since a string goes as it is; {_AS_QUESTION}"]
        return []


def _with_user_settings(messages: Messages, cells: Cells, config: DataConfig) -> Messages:
    if config.template is not None or config.instruction:
        text = _rewrite(messages[last_user_turn(messages)]["content"], cells, config)
        messages = with_last_user_text(messages, text)
    system = _system_of(cells) or config.system_prompt
    if system is not None and messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    return messages


def _system_of(cells: Cells) -> str | None:
    name = first_filled(cells, _SYSTEM_COLUMNS)
    return cells[name] if name and isinstance(cells[name], str) else None


def _rewrite(text: str, cells: Cells, config: DataConfig) -> str:
    if config.template is not None:
        values = {"question": text, "problem": text, **cells, "prompt": text}
        # One pass and known names only, so `\boxed{}` and braces in the data stay as they are.
        filled = TEMPLATE_FIELD.sub(
            lambda found: str(values.get(column_name(found[1]), found[0])), config.template
        )
        if filled == config.template:
            raise UnusableRow("[data] template has no {prompt} or {column} to fill in")
        text = filled
    return "\n\n".join(filter(None, (text, config.instruction)))


def _row_options(problem: DatasetProblem) -> dict[str, Any]:
    """What the row itself gives the chat template. Only a reward function can score tool calls."""
    options = table(problem.cells.get("chat_template_kwargs"))
    if problem.task.type == "custom" and first_filled(problem.cells, ["tools"]):
        options["tools"] = structured(problem.cells["tools"])
    return options
