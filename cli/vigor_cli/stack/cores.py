"""How the engine's and the trainer's threads share the CPU cores.

The threads of one torch operation wait for each other at its end. While other programs hold the
cores, one of them is nearly always queued, and the rest wait out its turn. Fewer threads would
mend that, but would change the rounding, and so the run. Keeping them all on one core does not.
"""

import contextlib
import math
import os
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_MEASURE_EVERY_S = 1.0
_LEAST_CORES_TO_SPREAD = 1.35
# With more, even a busy machine may owe the run several cores, and one would be a loss.
_MOST_CORES_TO_CONFINE = 4


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Physical cores, as torch counts them, but within a container's quota, which torch ignores."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    cores = min(physical, len(_allowed_cores()) or physical)
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No quota reads "max", or else -1.
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def thread_variables(processes: int = 1) -> dict[str, str]:
    """Divides the cores among so many processes, unless the user has chosen."""
    threads = str(max(1, usable_cores() // processes))
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads)}


class _Reading(NamedTuple):
    at: float
    available_s: float
    """CPU seconds so far that were idle or the run's own."""


class CoreKeeper:
    """Keeps each computing process on one core, while the run gets about one core or less."""

    def __init__(self) -> None:
        self._cores = _allowed_cores()
        self._last: _Reading | None = None
        self._is_confined = False

    def update(self, computing: Sequence[int], others: Sequence[int]) -> None:
        """Takes the ids of the run's processes. Call it often; it acts once a second."""
        if not (computing and 1 < len(self._cores) <= _MOST_CORES_TO_CONFINE):
            return
        last = self._last
        if last and time.monotonic() < last.at + _MEASURE_EVERY_S:
            return
        # A process or a thread may have just ended. An LXC container lists only its own cores'
        # times, so the host's numbers for them may be past the end of that list.
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            self._last = now = self._read([*computing, *others])
            if last:
                available = (now.available_s - last.available_s) / (now.at - last.at)
                self.confine(computing, available < _LEAST_CORES_TO_SPREAD)

    def confine(self, processes: Sequence[int], is_confined: bool) -> None:
        if is_confined == self._is_confined:
            return
        # At random, so that two runs on one machine do not keep choosing the same core.
        cores = random.sample(self._cores, len(self._cores))
        for place, process in enumerate(processes):
            allowed = [cores[place % len(cores)]] if is_confined else cores
            for thread in psutil.Process(process).threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, allowed)
        self._is_confined = is_confined

    def _read(self, processes: Sequence[int]) -> _Reading:
        times = psutil.cpu_times(percpu=True)
        idle = sum(times[core].idle + times[core].iowait for core in self._cores)
        own = sum(sum(psutil.Process(process).cpu_times()[:2]) for process in processes)
        return _Reading(time.monotonic(), idle + own)


def _allowed_cores() -> list[int]:
    """Empty where the system does not say, as on macOS."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
