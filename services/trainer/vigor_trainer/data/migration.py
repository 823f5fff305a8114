"""Whether release 0.1.0 may have read the training data in another way.

A run stores its data's fingerprint, and refuses to resume with another. If 0.1.0 stored it, the
fingerprint also differs wherever 0.1.0 misread a row, and such a run must be allowed to go on. For
data that both read alike, a different fingerprint still proves that the data has changed.
"""

from typing import Any

from vigor_trainer.data import families
from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.family import PASSAGES
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.data.rows import first_filled, table

_NEW_COLUMNS = ("system", "system_prompt", "tools", "chat_template_kwargs", *PASSAGES)


def may_read_differently(config: DataConfig, tokenizer: Any) -> bool:
    if not all(isinstance(entry, str) for entry in config.train):
        return False  # That release had no tables, so the user has changed the data.
    sources = [source.path for source in config.train_sources]
    if len(set(sources)) < len(sources) or "continue_final_message" in config.chat_template_kwargs:
        return True
    return not all(
        problem and _has_same_prompt(problem, tokenizer) and _has_same_task(problem)
        for name in sources
        for _, _, problem in SourceReader(name, config).problems()
    )


def _has_same_prompt(problem: DatasetProblem, tokenizer: Any) -> bool:
    prompt = problem.prompt
    if first_filled(problem.cells, _NEW_COLUMNS):
        return False
    if isinstance(prompt, str):
        return not any(token in prompt for token in tokenizer.all_special_tokens)
    return bool(prompt[-1]["role"] != "assistant")


def _has_same_task(problem: DatasetProblem) -> bool:
    if problem.family not in (families.PLAIN, families.VERL, families.OWN_TASK):
        return False
    if problem.task.type != "math" or problem.family is families.OWN_TASK:
        return problem.task.type == "custom" or problem.family is families.OWN_TASK
    cells = table(problem.cells.get("reward_model")) or problem.cells
    cell, answer = cells[first_filled(cells, families.ANSWERS) or "answer"], problem.task.answer
    if not isinstance(cell, str):
        return True
    # A bare answer, GSM8K's last line, or a box.
    is_boxed = f"\\boxed{{{answer}}}" in cell and "####" not in cell
    return is_boxed or cell.strip() == answer or cell.replace(",", "").endswith(f"#### {answer}")
