"""Measures a training process and all its children from outside, step by step."""

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tests.support.processes import ROOT

_POLL_S = 0.05


@dataclass
class Trace:
    lines: list[dict[str, Any]] = field(default_factory=list)
    walls: list[float] = field(default_factory=list)
    cpus: list[float] = field(default_factory=list)
    """The clocks at the end of each step."""
    peak_bytes: int = 0
    """Of the sum of the resident sizes, which counts shared pages more than once."""


def watch(
    command: Sequence[str], metrics: Path, stop_after: int | None, servers: Sequence[int]
) -> Trace:
    """`servers` are the ids of other processes that work for this one."""
    trace = Trace()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT)
        roots = [process, *map(psutil.Process, servers)]
        try:
            _follow(process, roots, metrics, stop_after, trace)
        finally:
            failed = process.poll()
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait(60)
        log.seek(0)
        if failed:
            raise SystemExit(log.read()[-4000:])
    return trace


def _follow(
    process: psutil.Popen,
    roots: list[psutil.Process],
    metrics: Path,
    stop_after: int | None,
    trace: Trace,
) -> None:
    family, polls = roots, 0
    while process.poll() is None and len(trace.lines) != stop_after:
        time.sleep(_POLL_S)
        polls += 1
        with contextlib.suppress(psutil.NoSuchProcess):
            if polls % 20 == 0:  # Listing every process is costly, and the family rarely changes.
                family = [*roots, *(c for root in roots for c in root.children(recursive=True))]
            trace.peak_bytes = max(trace.peak_bytes, sum(p.memory_info().rss for p in family))
            for line in _steps(metrics)[len(trace.lines) :]:
                trace.cpus.append(sum(sum(member.cpu_times()[:4]) for member in family))
                trace.walls.append(time.perf_counter())
                trace.lines.append(line)


def _steps(metrics: Path) -> list[dict[str, Any]]:
    whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [line for line in map(json.loads, whole_lines) if line["step"]]
