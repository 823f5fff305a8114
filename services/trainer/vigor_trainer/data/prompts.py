"""Adds to a row's prompt what its task assumes: the passage, the options, the form of answer."""

import re

from vigor_proto import ChoiceTask, CodeTask
from vigor_trainer.data import choices
from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.family import PASSAGES, PROMPTS, BareQuestion, RowPrompt
from vigor_trainer.data.messages import (
    Messages,
    is_prefill,
    last_user_turn,
    user_turn,
    with_last_user_text,
)
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.rows import Cells, first_filled

_USE_STREAMS = "Read standard input, and write to standard output."
_HOW_TO_ANSWER = {
    "boxed": "Put your final answer in \\boxed{}.",
    "hash": "End with #### and your final answer.",
    "answer_line": 'End with "Answer:" and your final answer.',
    "answer_tags": "Put your final answer between <answer> and </answer>.",
}


def complete_prompt(
    prompt: RowPrompt | None, problem: DatasetProblem, config: DataConfig
) -> str | Messages:
    task = problem.task
    if prompt is None:
        # A template may make the whole prompt out of other columns.
        makes_one = config.template and "{prompt}" not in config.template
        return user_turn("") if makes_one and not first_filled(problem.cells, PROMPTS) else ""
    if isinstance(prompt, BareQuestion):
        text = _with_passage(prompt.text, problem.cells, config)
        if task.type == "code" and (request := _interface(task, prompt)):
            text += f"\n\n{request}"
        elif task.type == "gym" and not _has_instruction(text, config):
            text += f"\n\n{_HOW_TO_ANSWER['answer_tags']}"
        elif (
            task.type == "math" and prompt.needs_instruction and not _has_instruction(text, config)
        ):
            text += f"\n\n{_HOW_TO_ANSWER.get(task.format, _HOW_TO_ANSWER['boxed'])}"
        prompt = user_turn(text)
    elif isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt = _without_answer(prompt, problem, config)
    return _with_options(prompt, task, config) if task.type == "choice" else prompt


def _with_passage(question: str, cells: Cells, config: DataConfig) -> str:
    """Puts the text that a question is about before it, unless the user's settings place it."""
    name = first_filled(cells, PASSAGES)
    if not name or not isinstance(cells[name], str) or name in config.named_columns():
        return question
    passage = cells[name].strip()
    return question if passage in question else f"{passage}\n\n{question}"


def _has_instruction(text: str, config: DataConfig) -> bool:
    return bool(config.instruction is not None or config.template or "\\boxed" in text)


def _interface(task: CodeTask, question: BareQuestion) -> str:
    """What the tests assume of a solution, which a bare problem statement leaves out."""
    if task.language == "cpp":
        request = "Answer with C++ code in a ```cpp block."
        return "" if "```cpp" in question.text else f"{request} {_USE_STREAMS}"
    request = "Answer with Python code in a ```python block."
    tests, starter_code = task.tests, question.starter_code.strip()
    if "```python" in question.text:
        names = re.findall(r"def (\w+)\(", starter_code)
        names += [tests.function] if tests.style == "call" else []
        if all(name in question.text for name in names):
            return ""
    if starter_code:
        return f"{request} Start from this:\n```python\n{starter_code}\n```"
    if tests.style == "call":
        return f"{request} Define the function `{tests.function}`."
    if tests.style == "assert" and tests.cases:
        if checked := re.fullmatch(r"check\((.+)\)", tests.cases[0]):
            return f"{request} The tests call `{checked[1]}`."
        # A whole suite would give away every expected value.
        example = re.search(r"(?:self\.)?assert.*", tests.cases[0])
        shown = example[0] if example and tests.cases[0].count("assert") > 1 else tests.cases[0]
        return f"{request} It must pass tests such as:\n{shown}"
    return f"{request} {_USE_STREAMS}"


def _with_options(prompt: str | Messages, task: ChoiceTask, config: DataConfig) -> str | Messages:
    messages = user_turn(prompt) if isinstance(prompt, str) else prompt
    text = messages[last_user_turn(messages)]["content"]
    if choices.shows_options(text, task.options):
        return prompt
    text += f"\n\n{choices.option_lines(task.options)}"
    if config.instruction is None:
        how = _HOW_TO_ANSWER.get(task.format, _HOW_TO_ANSWER["answer_line"])
        text += "\n\n" + how.replace("your final answer", "the letter of the right option")
    return with_last_user_text(messages, text)


def _without_answer(messages: Messages, problem: DatasetProblem, config: DataConfig) -> Messages:
    """Keeps a final assistant message only if it is a prefill."""
    keep = config.chat_template_kwargs.get("continue_final_message")
    if keep is None:
        is_prompt_column = bool(first_filled(problem.cells, ["prompt"]))
        gold = getattr(problem.task, "answer", None)
        keep = is_prefill(messages[-1]["content"], gold, is_prompt_column)
    while not keep and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return messages
