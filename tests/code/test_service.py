import base64
import hashlib
import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.docs import examples
from tests.support.processes import wait_until
from tests.support.programs import ADDITION, ADDS, code_verifier

RUNS = "vigor_verifier_sandbox_runs_total"
WAITS = "import time\nopen('ready', 'w').close()\ntime.sleep(100)"


def put(verifier, body, name=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    name = name or hashlib.sha256(body).hexdigest()
    reply = verifier.http.put(f"/v1/test-sets/{name}", content=body)
    return reply, {"style": "stored", "sha256": name}


def ask(tests, completion=ADDS, **task):
    task = {"type": "code", "tests": tests, **task}
    return {"items": [{"task": task, "completions": [completion]}]}


def padded(megabytes, mark=""):
    case = {"input": f"1 2\n{mark}" + " " * int(megabytes * 2**20), "output": "3"}
    return {"style": "stdio", "cases": [case]}


def ready(verifier, count=1):
    wait_until(lambda: len(list(verifier.scratch.glob("*/ready"))) == count, "the programs")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_stored_sets_are_judged_and_the_least_used_is_dropped(verifier):
    (reply, first), (_, second) = put(verifier, padded(1.5, "a")), put(verifier, padded(1.5, "b"))
    assert reply.status_code == 204
    assert [v["reward"] for v in verifier.judge([ADDS, "print(4)"], first)] == [1, 0]
    put(verifier, padded(1.5, "c"))
    missing = verifier.http.post("/v1/verify", json=ask(second))
    assert (missing.status_code, missing.json()["missing_test_sets"]) == (409, [second["sha256"]])
    assert verifier.judge([ADDS], first)[0]["reward"] == 1
    assert verifier.metric("vigor_verifier_test_set_bytes") <= 4 * 2**20


@pytest.mark.parametrize(
    ("body", "name", "status", "detail"),
    [
        (ADDITION, "0" * 64, 422, "SHA-256"),
        (ADDITION, "short", 422, "sha256"),
        (b"{", None, 422, "not JSON"),
        ({"style": "stdio", "cases": [{"input": ""}]}, None, 422, "cases.0.output"),
        (padded(5), None, 413, "--test-set-cache-mb"),
    ],
    ids=["hash", "name", "json", "shape", "size"],
)
def test_a_bad_set_is_refused(verifier, body, name, status, detail):
    reply, _ = put(verifier, body, name)
    assert reply.status_code == status
    assert detail in reply.json()["detail"]


def test_a_stored_set_with_no_cases_is_an_invalid_task(verifier):
    _, stored = put(verifier, ADDITION | {"cases": []})
    assert verifier.judge([ADDS], stored)[0]["status"] == "invalid_task"


def test_the_same_program_runs_once_for_each_task(verifier):
    program = f"import time; time.sleep(0.2); {ADDS}"
    same = [f"{prose}\n```python\n{program}\n```" for prose in ("One.", "Two.", "Two.")]
    before = verifier.metric(RUNS)
    with ThreadPoolExecutor() as threads:
        together = list(threads.map(verifier.judge, [same, same]))
    assert [v["reward"] for verdicts in (*together, verifier.judge(same)) for v in verdicts] == [
        1
    ] * 9
    assert verifier.metric(RUNS) == before + 1
    assert verifier.judge(same, time_limit_s=0.05)[0]["reward"] == 0
    other = {"style": "stdio", "cases": [{"input": "1 2\n", "output": "4\n"}]}
    assert verifier.judge(same, other)[0]["reward"] == 0


@pytest.mark.parametrize(("scoring", "passed"), [("all_pass", 1), ("pass_rate", 2)])
def test_a_slow_program_spreads_over_idle_workers(verifier, scoring, passed):
    waits = "wait(signal.SIGUSR1) == signal.SIGUSR1"
    cases = ["assert nap()", f"assert not {waits}", f"assert {waits}"]
    program = """import signal, time
nap = lambda: not time.sleep(0.5)
def wait(number):
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    open('ready', 'w').close()
    return signal.sigtimedwait([number], 100).si_signo"""
    tests = {"style": "assert", "cases": cases}
    with ThreadPoolExecutor() as threads:
        judged = threads.submit(verifier.judge, [program], tests, scoring=scoring, time_limit_s=120)
        ready(verifier, count=2)
        for running in verifier.programs():
            running.send_signal(signal.SIGUSR1)
    (verdict,) = judged.result()
    assert (verdict["passed"], verdict["detail"]) == (passed, "test 2: AssertionError")


def test_a_caller_that_leaves_frees_the_worker(verifier):
    verifier.judge([f"{ADDS}  # warm {n}" for n in range(4)])
    workers = verifier.workers()
    with pytest.raises(httpx.ReadTimeout):
        body = ask(ADDITION, WAITS, time_limit_s=120)
        verifier.http.post("/v1/verify", json=body, timeout=1)
    wait_until(lambda: not verifier.metric("vigor_verifier_sandbox_busy"), "a free worker", 60)
    wait_until(lambda: not verifier.programs(), "the program's end", 60)
    assert all(v["reward"] for v in verifier.judge([f"{ADDS}  # next {n}" for n in range(4)]))
    assert verifier.workers() == workers


@pytest.mark.parametrize("victim", ["worker", "program"])
def test_a_kill_from_outside_is_retried_and_never_scored(verifier, victim):
    with ThreadPoolExecutor() as threads:
        judged = threads.submit(verifier.judge, [WAITS], time_limit_s=120)
        killed = []
        for _ in range(2):
            wait_until(lambda: set(verifier.programs()) - set(killed), "a run")
            ready(verifier)
            (program,) = verifier.programs()
            killed.append(program)
            (program.parent() if victim == "worker" else program).kill()
            wait_until(lambda: has_ended(killed[-1]), "the program's end", 60)
    assert (judged.result()[0]["status"], judged.result()[0]["reward"]) == ("error", None)
    assert verifier.judge([f"{ADDS}  # {victim}"])[0]["reward"] == 1
    assert verifier.footprint()["scratch files"] == 0


def test_a_removed_scratch_folder_is_made_again(verifier, run):
    for folder in verifier.scratch.iterdir():
        shutil.rmtree(folder)
    assert run("open('file', 'w')")["outcome"] == "Success"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_everything_ends_with_the_service(tmp_path, number):
    with ThreadPoolExecutor() as threads, code_verifier(tmp_path) as verifier:
        threads.submit(verifier.judge, [WAITS], time_limit_s=120)
        ready(verifier)
        family = verifier.workers() + verifier.programs()
        verifier.server.signal(number)
        wait_until(lambda: all(map(has_ended, family)), "the sandbox's end", 60)
    assert not list(tmp_path.iterdir())


def test_run_code_answers_as_sandboxfusion_does(verifier):
    request = {"code": ADDS, "stdin": "1 2", "language": "python", "files": {}, "fetch_files": []}
    reply = verifier.http.post("/run_code", json=request | {"memory_limit_MB": 1024}).json()
    assert 0 < reply["run_result"].pop("execution_time") < 10
    assert reply == {
        "status": "Success",
        "message": "",
        "compile_result": None,
        "executor_pod_name": None,
        "files": {},
        "run_result": {"status": "Finished", "return_code": 0, "stdout": "3\n", "stderr": ""},
    }


def test_run_code_failures(run):
    crash = run("print(1)\n1 / 0")
    assert (crash["outcome"], crash["status"], crash["return_code"]) == ("Failed", "Finished", 1)
    assert crash["stdout"] == "1\n"
    assert 'File "main.py", line 2, in <module>\n    1 / 0' in crash["stderr"]
    assert "vigor" not in crash["stderr"]
    assert "SyntaxError" in run("def")["stderr"]
    slow = run("print(1, flush=True)\nimport time\ntime.sleep(20)", run_timeout=0.3)
    assert (slow["outcome"], slow["status"]) == ("Failed", "TimeLimitExceeded")
    assert (slow["return_code"], slow["stdout"]) == (None, "1\n")


def test_run_code_takes_and_returns_files(run):
    files = {"pkg/helper.py": base64.b64encode(b"WORD = 'hi'").decode(), "skipped": None}
    code = "from pkg.helper import WORD\nopen('out', 'w').write(WORD)"
    reply = run(code, files=files, fetch_files=["out", "absent"])
    assert reply["files"] == {"out": base64.b64encode(b"hi").decode()}


@pytest.mark.parametrize(
    "fields", [{"language": "cpp"}, {"files": {"../up": ""}}, {"fetch_files": ["/absolute"]}]
)
def test_run_code_refuses(verifier, fields):
    reply = verifier.http.post("/run_code", json={"code": "", "language": "python"} | fields)
    assert reply.status_code == 422
    assert next(iter(fields)) in reply.json()["detail"]


def test_run_code_queues_and_then_answers_504(verifier):
    def post(compile_timeout):
        request = {"code": "", "language": "python", "run_timeout": 1}
        return verifier.http.post("/run_code", json=request | {"compile_timeout": compile_timeout})

    with ThreadPoolExecutor() as threads:
        threads.submit(verifier.judge, [WAITS, WAITS + "  # too"], time_limit_s=119)
        ready(verifier, count=2)
        patient = threads.submit(post, 300)
        assert post(0).status_code == 504
        for program in verifier.programs():
            program.terminate()
    assert patient.result().json()["status"] == "Success"


def test_the_manuals_example(verifier, capsys):
    in_python, in_cpp = examples("docs/code-tasks.md", "python")
    has_compiler = bool(shutil.which("g++"))
    script = in_python + in_cpp * has_compiler
    exec(script.replace("http://127.0.0.1:8701", verifier.server.url), {})
    assert capsys.readouterr().out == "[1.0, 0.5]\n" + "1.0\n" * has_compiler


def test_a_verdict_says_whether_the_reply_held_a_program(verifier):
    replies = ["```python\ndef f(:\n```", "N = 2", "I cannot do that.\nSorry about it.", ""]
    verdicts = verifier.judge(replies, {"style": "assert", "cases": ["assert N == 1"]})
    assert [verdict["answered"] for verdict in verdicts] == [True, True, False, False]
