"""The report of a long run: its size, the time to open it, and what it costs the trainer.

The run is made up, at a GPU run's sizes: 256 prompts a step from 20,000 in three sources, groups of
8, completions of about 6,000 characters, three reward parts and two held-out sets. Its logs take
about 1.5 GB of a temporary folder. The baseline is parsing `metrics.jsonl` once.
"""

import argparse
import json
import math
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from tests.support.browser import chromium
from tests.support.written_runs import WrittenRun, chat, group, rollout
from vigor_trainer.report import write_report
from vigor_trainer.report.runs import RunReader, write_runs

PROMPTS, ROWS, GROUP = 256, 20_000, 8
SOURCES = ("math", "code", "logic")
_WORDS = ("so", "the", "sum", "is", "x^2", "\\frac{a}{b}", "<", "wait,", "then", "≤", "check\n")
_DRAWN = """async () => {
  while (!document.querySelector("canvas")) await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  return performance.now();
}"""


class LongRun:
    """The trainer's own code writes its first step. The others are copies with new values."""

    def __init__(self, path: Path) -> None:
        self.random = random.Random(0)
        run = WrittenRun(path)
        groups = [(self._group(row), "42") for row in range(PROMPTS)]
        started = time.process_time()
        self.line = run.add_step(groups, lambda name: SOURCES[int(name[4:]) % 3])
        self.logging_s = time.process_time() - started
        self.folder, self.step = run.folder, 1
        self.line |= dict.fromkeys(("loss", "grad_norm", "lr", "kl", "clip_fraction"), 0.2)
        self.line |= dict.fromkeys(("logprob_gap", "logprob_gap_max", "peak_memory_gb"), 0.01)
        self.line |= dict.fromkeys(("trained_tokens", "forward_tokens", "tokens_per_s"), 10**6)
        self.line |= {"step_s": 62.0, "time": {"generate": 40.0, "train": 18.0, "push": 4.0}}
        self.samples = self.folder.samples.path.read_text()
        self.failure = self.folder.failures.read()[0]

    def add_steps(self, count: int) -> None:
        logs = (self.folder.history, self.folder.samples, self.folder.failures, self.folder.metrics)
        for self.step in range(self.step + 1, self.step + count + 1):  # noqa: B020
            for log, text in zip(logs, self._texts(), strict=True):
                with log.path.open("a") as file:
                    file.write(text)

    def _texts(self) -> list[str]:
        step, rows = self.step, self.random.sample(range(ROWS), PROMPTS)
        skill = 1 - math.exp(-step / 1500)
        rights = [max(0, min(GROUP, round(row % 20 - 11 + 10 * skill))) for row in rows]
        prompts = [
            {"id": f"row-{row}", "rewards": [1.0] * n + [0.0] * (GROUP - n), "lengths": [2000] * 8}
            for row, n in zip(rows, rights, strict=True)
        ]
        failed = [row for row, n in zip(rows, rights, strict=True) if not n][:8]
        failures = [self.failure | {"step": step, "prompt_id": f"row-{row}"} for row in failed]
        line = self._noisy(self.line) | {"step": step, "reward": sum(rights) / GROUP / PROMPTS}
        if step % 20 == 0:
            scores = self._noisy({"mean@8": 0.2 + 0.4 * skill, "pass@8": 0.4 + 0.4 * skill})
            line |= {"eval_reward": scores["mean@8"], "eval": {"math500": scores, "aime": scores}}
        return [
            json.dumps({"step": step, "prompts": prompts}) + "\n",
            self.samples.replace('{"step": 1,', f'{{"step": {step},'),
            "".join(json.dumps(each) + "\n" for each in failures),
            json.dumps(line) + "\n",
        ]

    def _noisy(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._noisy(each) for key, each in value.items()}
        return value * self.random.gauss(1, 0.05) if isinstance(value, float) else value

    def _group(self, row: int) -> Any:
        def text(words: int) -> str:
            return " ".join(self.random.choices(_WORDS, k=words))

        rights = [self.random.random() < row % 4 / 3 for _ in range(GROUP)]
        rollouts = [
            rollout(
                index,
                text(self.random.randrange(300, 2000)),
                is_right,
                rewards={"correct": float(is_right), "format": 0.9, "length": -0.1},
                found_answer="42" if is_right else "41",
                detail="answer: 42" if is_right else "answer: 41",
            )
            for index, is_right in enumerate(rights)
        ]
        return group(f"row-{row}", chat(text(120)), rollouts)


def cpu_s(work: Callable[[], Any]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def measure_trainer(run: LongRun, reader: RunReader) -> None:
    def rewrite() -> None:
        write_runs([reader.for_page(True, run.step)], run.folder.report, by_trainer=True)

    catching_up, rewrites = cpu_s(rewrite), []
    for _ in range(5):
        run.add_steps(1)
        rewrites.append(cpu_s(rewrite))
    last = run.folder.metrics.read()[-1]
    print(
        f"step {run.step:,}: catching up {catching_up:.2f} s; a rewrite {median(rewrites):.3f} s; "
        f"adding scores {cpu_s(lambda: run.folder.metrics.put(last)):.3f} s; "
        f"baseline {cpu_s(run.folder.metrics.read):.3f} s"
    )


def write_measuring_memory(folder: Path, page: Path) -> None:
    """Call it in a new process, whose memory holds nothing that has been freed."""
    before = psutil.Process().memory_info().rss
    write_report([folder], page)
    status = Path("/proc/self/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    print(f"memory: {(peak - before) / 1e6:.0f} MB more at the peak", flush=True)


def measure_page(browser: Any, path: Path) -> None:
    wall, cpu = [], []
    for _ in range(3):
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable")
        page.goto(path.as_uri())
        wall.append(page.evaluate(_DRAWN) / 1000)
        spent = {
            each["name"]: each["value"] for each in tools.send("Performance.getMetrics")["metrics"]
        }
        cpu.append(spent["ProcessTime"])
        page.close()
    print(
        f"{path.name}: {path.stat().st_size / 1e6:.1f} MB, drawn after {median(wall):.2f} s, "
        f"on {median(cpu):.2f} s of its tab's CPU time"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--runs", type=int, default=4, help="to overlay")
    parser.add_argument("--pages", type=Path, help="a folder in which to keep the pages")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pages = (args.pages or folder).absolute()
        run = LongRun(folder / "run")
        print(f"CPU time. A step's metrics, history and samples: {run.logging_s:.3f} s")
        for steps in (args.steps // 10, args.steps):
            run.add_steps(steps - 5 - run.step)
            measure_trainer(run, RunReader(run.folder.path, "run"))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_measuring_memory, (run.folder.path, pages / "one-run.html"))
        copies = [folder / f"run-{number}" for number in range(args.runs)]
        for copy in copies:
            copy.mkdir()
            for log in run.folder.path.glob("*.json*"):
                (copy / log.name).hardlink_to(log)
        write_report(copies, pages / "overlaid.html")
        with chromium() as browser:
            for name in ("one-run.html", "overlaid.html"):
                measure_page(browser, pages / name)


if __name__ == "__main__":
    main()
