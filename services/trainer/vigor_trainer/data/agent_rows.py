"""Reads a row for an agent, which gets every column and may supply the prompt and the reward."""

from vigor_proto.tasks import EpisodeTask
from vigor_trainer.data import families
from vigor_trainer.data.config import DataConfig
from vigor_trainer.data.layouts import read_row
from vigor_trainer.data.problem import DatasetProblem
from vigor_trainer.data.rows import AmbiguousFile, SourceRow, UnusableRow, first_filled

_ANSWERS = (*families.ANSWERS, "tests", "reward_model")


def read_agents_row(row: SourceRow, config: DataConfig) -> DatasetProblem:
    """A row whose answer can be read keeps its task. The agent scores any other."""
    if isinstance(row.cells, UnusableRow):
        raise row.cells
    try:
        return read_row(row, config, needs_prompt=False)
    except AmbiguousFile:
        raise
    except UnusableRow as fault:
        if "type" in config.task:
            raise
        as_episode = config.model_copy(update={"task": EpisodeTask().model_dump()})
        problem = read_row(row, as_episode, needs_prompt=False)
        if first_filled(row.cells, _ANSWERS):
            problem.remarks.append(
                f"but only the agent can score it, since its answer cannot be used: {fault}"
            )
        return problem
