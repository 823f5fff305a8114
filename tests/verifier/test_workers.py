import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.math_sets import boxed
from tests.support.processes import ROOT, VIGOR, wait_until
from tests.support.verifiers import custom_item, is_gone, math_item, running_verifier

CPU_S = 0.2
RESTARTS = 'worker_restarts_total{type="math"}'


@pytest.fixture(scope="module")
def strict():
    with running_verifier("--math-cpu-s", CPU_S, "--plugin-timeout-s", 0.5) as running:
        yield running


def endless(n):
    """Small enough at each step, and several times the limit in all."""
    terms = "+".join(f"\\tan({k + n}+xi)^i" for k in range(2, 232))
    return boxed(f"x + 10^{{-1200}}({terms})\\sin(0)")


def test_answers_past_the_cpu_limit_are_killed_and_their_neighbours_score(strict):
    before = strict.metric(RESTARTS)
    first, *others = strict.verify(
        math_item("x", endless(0), boxed("x"), boxed("2x"), endless(0)),
        *(math_item("x", endless(n)) for n in (1, 2)),
    )
    assert [verdict["reward"] for verdict in first] == [0, 1, 0, 0]
    assert all("CPU time" in verdicts[0]["detail"] for verdicts in (first, *others))
    # The first item loses a worker together and one alone; its repeat is not judged again.
    wait_until(lambda: strict.metric(RESTARTS) == before + 4, "the restarts to be counted")
    wait_until(lambda: len(strict.math_workers()) == 2, "the workers to be replaced")


def test_extraction_obeys_the_cpu_limit_too(strict):
    [[verdict]] = strict.verify(math_item("1", "\\boxed{1}" * 1_500_000))
    assert (verdict["status"], verdict["reward"]) == ("ok", 0)
    assert "CPU time" in verdict["detail"]


def while_workers_are_stopped(strict, then):
    wait_until(lambda: len(strict.math_workers()) == 2, "both workers")
    assert strict.rewards(math_item("1", "1")) == [1]
    workers = strict.math_workers()
    for worker in workers:
        worker.suspend()
    with ThreadPoolExecutor() as threads:
        item = math_item("\\sqrt{8}", boxed("2\\sqrt{2}"))
        reply = threads.submit(strict.verify, item)
        wait_until(lambda: strict.metric("pending") == 1, "the request")
        time.sleep(3 * CPU_S)
        for worker in workers:
            worker.send_signal(then)
        return reply.result(timeout=120)[0][0]


def test_waiting_for_a_cpu_does_not_fail_a_right_answer(strict):
    assert while_workers_are_stopped(strict, then=signal.SIGCONT)["reward"] == 1


def test_a_worker_killed_from_outside_is_an_error_and_not_a_zero(strict):
    verdict = while_workers_are_stopped(strict, then=signal.SIGKILL)
    assert (verdict["status"], verdict["reward"]) == ("error", None)
    wait_until(lambda: strict.rewards(math_item("1", "1")) == [1], "a new worker")


def test_an_answer_past_the_memory_limit_is_wrong():
    with running_verifier("--math-memory-mb", 96, "--math-cpu-s", 60) as small:
        [[greedy, plain]] = small.verify(math_item("1", "\\boxed{" + "{" * 2_000_000, "1"))
    assert (greedy["reward"], plain["reward"]) == (0, 1)
    assert "MemoryError" in greedy["detail"]


def test_hanging_plugins_are_killed_with_their_children(strict, tmp_path):
    results = strict.verify(*[custom_item("hang", str(tmp_path), "x")] * 3)
    assert [verdict["status"] for [verdict] in results] == ["error"] * 3
    pids = [int(file.name.partition("-")[2]) for file in tmp_path.iterdir()]
    wait_until(lambda: all(map(is_gone, pids)), "them to end", timeout=30)
    wait_until(lambda: strict.rewards(custom_item("as_told", [1], "x")) == [1], "a new worker")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_the_service(stop, tmp_path):
    with running_verifier() as doomed, doomed.send_and_stay(custom_item("hang", str(tmp_path), "")):
        wait_until(lambda: list(tmp_path.glob("worker-*")), "the plugin to start")
        pids = [int(file.name.partition("-")[2]) for file in tmp_path.iterdir()]
        pids += [worker.pid for worker in doomed.math_workers()]
        doomed.server.signal(stop)
        wait_until(lambda: all(map(is_gone, pids)), "every worker and child to end", timeout=60)


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [("reward", "module:function"), ("absent:f", "No module named"), ("math:sqrt", "too many")],
)
def test_a_bad_plugin_stops_the_service_with_one_line(plugin, cause):
    command = [*VIGOR, "serve", "verifier", "--port", "0", "--workers", "1", "--plugin", plugin]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert plugin in line
    assert cause in line
