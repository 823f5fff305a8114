"""Grades right and wrong answers to every dataset of reasoning-gym, as a run would.

Run it before allowing a new version of the library. A wrong answer is only a guess at one, so read
those that it lists: some are right in another spelling, or within a scorer's tolerance.
"""

import argparse
import asyncio
import json
import re
import time

from reasoning_gym.factory import DATASETS

from vigor_proto import GymTask, VerifyItem
from vigor_proto.gym import DATASET_NAMES, why_refused
from vigor_trainer.data import DataConfig
from vigor_trainer.data.gym_source import generate
from vigor_trainer.data.layouts import read_problem
from vigor_verifier.gym.grader import GymGrader


def tasks_of(name: str, size: int) -> list[GymTask]:
    rows = json.loads(json.dumps(list(generate(name, {"seed": 0, "size": size})), default=str))
    tasks = [read_problem(row, DataConfig(train="")).task for row in rows]
    assert {task.type for task in tasks} == {"gym"}, name
    return tasks


def right_answer(task: GymTask) -> str | None:
    metadata = task.entry["metadata"]
    if colouring := metadata.get("possible_answer"):
        return json.dumps(colouring)
    return task.entry["answer"] or metadata.get("example_correct_answer")


def wrong_answers(right: str, another: str) -> list[str]:
    first_raised = re.sub(r"\d+", lambda number: str(int(number[0]) + 1), right, count=1)
    guesses = [another, first_raised, f"-{right}", f"{right}, 987"]
    guesses += ["banana", "nan", "[]", "{}", "-987654"]
    return [guess for guess in dict.fromkeys(guesses) if guess.strip() != right.strip()]


async def main(size: int) -> None:
    assert DATASETS.keys() == DATASET_NAMES, "bring `vigor_proto.gym` up to date"
    names = [name for name in sorted(DATASETS) if not why_refused(name)]
    rights = passed = wrongs = paid = 0
    grading_s = 0.0
    async with GymGrader(1, None) as grader:
        for name in names:
            tasks = tasks_of(name, size)
            for task, other in zip(tasks, tasks[1:] + tasks[:1], strict=True):
                right = right_answer(task)
                wrong = wrong_answers(right or "", right_answer(other) or "")
                replies = [f"<answer>{answer}</answer>" for answer in [right or "", *wrong]]
                started = time.monotonic()
                first, *rest = await grader.grade(task, VerifyItem(task=task, completions=replies))
                grading_s += time.monotonic() - started
                rights, passed = rights + bool(right), passed + (first.reward == 1)
                wrongs, paid = wrongs + len(rest), paid + sum(v.reward == 1 for v in rest)
                if first.status != "ok" or (right and first.reward != 1):
                    print(f"{name}: refused {right!r:.60}: {first.detail}")
                for answer, verdict in zip(wrong, rest, strict=True):
                    if verdict.reward == 1:
                        print(f"{name}: took {answer!r:.60} for {right!r:.60}")
    print(f"{len(names)} of {len(DATASETS)} datasets, {size} problems each, in {grading_s:.0f} s")
    print(f"{passed} of {rights} right answers and {paid} of {wrongs} wrong ones scored 1")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=5, help="problems from each dataset")
    asyncio.run(main(parser.parse_args().size))
