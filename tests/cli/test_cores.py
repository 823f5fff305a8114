import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from vigor_cli.stack import cores
from vigor_cli.stack.cores import CoreKeeper, thread_variables, usable_cores

THREADED = "import threading; t = threading.Thread(target=input); t.start(); print(flush=True)"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 32),
        ({"cpu.max": "max 100000\n"}, 32),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 32),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(cores, "_allowed_cores", lambda: list(range(64)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == expected


def test_ranks_divide_the_cores_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert thread_variables(2) == {"OMP_NUM_THREADS": "3"}
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert thread_variables(2) == {"OMP_NUM_THREADS": "4"}


@pytest.mark.skipif(len(cores._allowed_cores()) < 2, reason="needs Linux and two cores")
def test_all_threads_keep_to_one_core_only_while_the_machine_is_busy(monkeypatch):
    allowed = cores._allowed_cores()[:2]
    machine = SimpleNamespace(now=0.0, idle=0.0, iowait=0.0)
    monkeypatch.setattr(cores, "_allowed_cores", lambda: allowed)
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [machine] * (allowed[-1] + 1))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-S", "-c", THREADED], **pipes) as process:
        process.stdout.readline()
        keeper = CoreKeeper()

        def cores_after(idle_share):
            machine.now += 10
            machine.idle += 10 * idle_share
            keeper.update([process.pid], [])
            threads = psutil.Process(process.pid).threads()
            assert len(threads) == 2
            return set().union(*(os.sched_getaffinity(thread.id) for thread in threads))

        assert len(cores_after(1)) > 1 and len(cores_after(0.9)) > 1
        assert len(cores_after(0.1)) == 1
        assert cores_after(0.9) == set(allowed)


def test_a_container_that_numbers_its_cores_anew_is_left_alone(monkeypatch):
    monkeypatch.setattr(cores, "_allowed_cores", lambda: [6, 7])
    monkeypatch.setattr(cores, "_MEASURE_EVERY_S", 0)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: [SimpleNamespace(idle=0, iowait=0)] * 2)
    monkeypatch.setattr(CoreKeeper, "confine", lambda *_: pytest.fail("it has no reading to go by"))
    keeper = CoreKeeper()
    for _ in range(2):
        keeper.update([os.getpid()], [])
