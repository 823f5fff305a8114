"""The verifier's code verdicts on public data, beside each dataset's own.

The CodeGen samples have no labels, so OpenAI's harness judges them in the same run. It needs
`pip install --no-deps human-eval`, and it runs the samples without a sandbox.
"""

import argparse
import gzip
import json
import multiprocessing
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from typing import Any, NamedTuple

from tests.support.programs import CodeVerifier, code_verifier
from tests.support.shared_data import DATA
from vigor_trainer.data import DataConfig
from vigor_trainer.data.code_tests import code_task, read_tests
from vigor_trainer.data.layouts import read_problem

Row = dict[str, Any]
HUMANEVAL_LIMIT_S = 3


class Sample(NamedTuple):
    name: str
    task: Row
    completion: str
    is_right: bool
    caveat: str = ""
    """Why the reference's verdict cannot be trusted."""


def rows(name: str) -> list[Row]:
    opener = gzip.open if name.endswith(".gz") else open
    with opener(DATA / "code" / name, "rt") as lines:
        return [json.loads(line) for line in lines]


def task_of(row: Row) -> Row:
    return read_problem(row, DataConfig(train="")).task.model_dump()


def humaneval() -> Iterator[Sample]:
    for row in rows("HumanEval.jsonl.gz"):
        yield Sample(row["task_id"], task_of(row), row["canonical_solution"], True)


def mbpp() -> Iterator[Sample]:
    for row in rows("mbpp.jsonl"):
        yield Sample(str(row["task_id"]), task_of(row), row["code"], True)


def apps_accepted() -> Iterator[Sample]:
    for row in rows("apps_train5.jsonl"):
        for index, solution in enumerate(json.loads(row["solutions"])):
            yield Sample(f"{row['problem_id']}/{index}", task_of(row), solution, True)


def apps_gpt4() -> Iterator[Sample]:
    """MapCoder gave every problem its tests on standard input, even those with a function."""
    for row in rows("apps150_gpt4_direct.jsonl"):
        cases = [{"input": c["input"], "output": str(c["output"][0])} for c in row["test_list"]]
        task = code_task(read_tests(cases))
        is_text = all(isinstance(case["output"][0], str) for case in row["test_list"])
        caveat = "" if is_text else "its harness fails any expected output that is not a string"
        yield Sample(str(row["id"]), task, row["responses"][0], row["is_solved"], caveat)


def livecodebench() -> Iterator[Sample]:
    problems = rows("livecodebench_sandboxfusion.jsonl")
    for problem, row in zip(problems, rows("livecodebench_o1mini_3.jsonl"), strict=True):
        yield Sample(row["question_id"], task_of(problem), *row["output_list"], *row["graded_list"])


def codegen(indices: range) -> Iterator[Sample]:
    """The samples continue HumanEval's prompts without their examples, in the order of the ids."""
    problems = sorted(rows("HumanEval.jsonl.gz"), key=lambda problem: problem["task_id"])
    sampled = rows("humaneval_codegen16b_100samples.jsonl")
    chosen = [
        (problem | {"prompt": row["prompt"]}, index, row["samples"][index])
        for problem, row in zip(problems, sampled, strict=True)
        for index in indices
    ]
    assert all(f"def {problem['entry_point']}(" in problem["prompt"] for problem, _, _ in chosen)
    jobs = [(problem, completion) for problem, _, completion in chosen]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(openai_verdict, jobs, chunksize=16))
    for (problem, index, completion), result in zip(chosen, results, strict=True):
        task = task_of(problem) | {"time_limit_s": HUMANEVAL_LIMIT_S}
        caveat = "its limit is on wall time" if result == "timed out" else ""
        yield Sample(f"{problem['task_id']}/{index}", task, completion, result == "passed", caveat)


def openai_verdict(job: tuple[Row, str]) -> str:
    from human_eval.execution import check_correctness

    # The harness sets no memory limit, and some samples fill a list for ever.
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    return str(check_correctness(*job, HUMANEVAL_LIMIT_S)["result"])


def compare(verifier: CodeVerifier, title: str, samples: list[Sample]) -> None:
    verdicts = []
    for start in range(0, len(samples), 1000):
        items = [{"task": s.task, "completions": [s.completion]} for s in samples[start:][:1000]]
        verdicts += [verdict for (verdict,) in verifier.verify(items)]
    pairs = zip(samples, verdicts, strict=True)
    differ = [(sample, v) for sample, v in pairs if v["reward"] != float(sample.is_right)]
    theirs, ours = sum(s.is_right for s in samples), sum(v["reward"] == 1 for v in verdicts)
    print(f"{title:<16}{len(samples):>10}{theirs:>14}{ours:>12}{len(differ):>8}", flush=True)
    for sample, verdict in differ:
        reference = f"{sample.is_right} ({sample.caveat})" if sample.caveat else sample.is_right
        print(f"    {sample.name}: ours {verdict['detail'] or True}; reference {reference}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10, help="of each CodeGen problem's 100")
    parser.add_argument("--first", type=int, default=0, help="the first of those samples")
    parser.add_argument("sets", nargs="*", help="default: all")
    args = parser.parse_args()
    sets = {read.__name__: read for read in (humaneval, mbpp, apps_accepted, apps_gpt4)}
    sets["livecodebench"] = livecodebench
    if find_spec("human_eval"):
        sets["codegen"] = lambda: codegen(range(args.first, args.first + args.samples))
    else:
        print("codegen is left out: its reference, the human-eval package, is not installed")
    print(f"{'set':<16}{'programs':>10}{'right by ref.':>14}{'right here':>12}{'differ':>8}")
    with tempfile.TemporaryDirectory() as scratch, code_verifier(scratch) as verifier:
        for name in args.sets or sets:
            compare(verifier, name, list(sets[name]()))


if __name__ == "__main__":
    main()
