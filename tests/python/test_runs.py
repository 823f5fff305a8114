"""The manual's examples on real services: in a notebook's kernel, in a script, and here."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from jupyter_client import KernelManager

import vigor_rl
from tests.support.commands import running, wait_until_gone
from tests.support.docs import examples
from tests.support.processes import vigor_server
from tests.support.simulated_engine import SimulatedEngine
from vigor_client import AllocatorError, Client
from vigor_rl._training import prepare
from vigor_trainer.inputs import check_inputs
from vigor_verifier.special_tokens import without_final_tokens

FIRST, REWARD, AGENT, SERVE = examples("docs/python.md", "python")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def opening(tiny_model):
    """The first example up to its call. The runs share an engine, which is slow to start."""
    with vigor_server("engine", "--model", tiny_model) as engine:
        shared = {"engine.url": engine.url, "verifier.workers": 1, "run.dir": "run"}
        setup = FIRST.replace(MODEL, str(tiny_model)).partition("run = ")[0]
        yield f"{setup}config |= {shared}\n"


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", connection_file=str(folder / "k.json"))
        self.manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder)})
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=200)

    def run(self, cell, on_output=lambda text: None):
        """Returns what the cell showed, with any error."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or "\n".join(content.get("traceback", ())))
            on_output("".join(shown))

        # With `stop_on_error`, the kernel drops a cell that arrives just after a failed one.
        self.client.execute_interactive(cell, output_hook=show, stop_on_error=False, timeout=400)
        return "".join(shown)

    def processes(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


def test_a_notebook_is_interrupted_and_a_new_kernel_goes_on(opening, tmp_path):
    # With no part named `correct`, and no gold answer, the two functions are the whole reward.
    cell = opening + REWARD.replace('"correct"', '"word"')
    processes = []
    with contextlib.closing(Notebook(tmp_path)) as notebook:

        def interrupt_after_a_step(shown):
            if "step 1/" in shown and not processes:
                processes.extend(notebook.processes())
                notebook.manager.interrupt_kernel()

        shown = notebook.run(cell.replace('steps": 3', 'steps": 100000'), interrupt_after_a_step)
        assert len(processes) > 4 and not notebook.processes()
        wait_until_gone(processes)
    assert "only your functions (brevity, word) give the reward" in shown
    assert "KeyboardInterrupt" in shown
    saved = int(re.search(r"Step (\d+) is saved in .*same call to resume", shown)[1])

    cell = cell.replace('steps": 3', f'steps": {saved + 1}').replace(".lower()", ".casefold()")
    with contextlib.closing(Notebook(tmp_path)) as notebook:
        shown = notebook.run(f"# One function is edited, and the other has only moved.\n{cell}")
        assert f"after step {saved}" in shown
        assert re.findall(r"reward function \S+:(\w+) has changed", shown) == ["word"]
        assert "has finished" in notebook.run(cell)
        steps = notebook.run('print([line["step"] for line in run.metrics])')
        assert json.loads(steps) == list(range(1, saved + 2))
        assert "brevity or a value that it uses has changed" in notebook.run(
            cell.replace("/ 100", "/ 50")
        )
        assert "another config: data.train" in notebook.run(cell.replace("Grass", "Moss"))
        assert not notebook.processes()
    run = vigor_rl.Run(tmp_path / "run")
    assert list(run.model_dir.glob("*.safetensors")) and run.report.is_file()
    parts = run.metrics[-1]["rewards"]
    assert parts["brevity"] < 0
    assert run.metrics[-1]["reward"] == pytest.approx(parts["word"] + 0.1 * parts["brevity"])


FAILING = """
import os, signal, psutil
print("the script begins")
def state():
    return dict(os.environ), os.getcwd(), list(map(signal.getsignal, range(1, 32)))
def broken(prompt, completions, data):
    return data["missing"]
before = state()
try:
    changes["agent"] = {"workers": 1, "max_turns": 2}
    vigor_rl.train(config | changes, {"broken": broken}, Parity)
finally:
    assert state() == before and not psutil.Process().children()
"""


def test_a_script_gets_the_traceback_of_the_function_that_scores_its_agent(opening, tmp_path):
    (tmp_path / "script.py").write_text(opening + AGENT.partition("run = ")[0] + FAILING)
    (tmp_path / "tmp").mkdir()
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        capture_output=True,
        text=True,
        timeout=500,
    )
    raised = done.stderr.rpartition("VigorError: ")[2]
    assert 'in broken\n    return data["missing"]' in raised, done.stderr
    assert "AssertionError" not in raised
    logs = [file.read_text() for file in tmp_path.glob("run/logs/*.log")]
    assert "".join([done.stdout, *logs]).count("the script begins") == 1
    assert not list(tmp_path.glob("tmp/vigor-*"))


def test_the_manuals_calls_pass_a_runs_checks_and_its_model_is_served(
    tiny_model, tmp_path, monkeypatch
):
    def check(config, rewards=None, agent=None):
        check_inputs(prepare(config, rewards, agent, Path(tempfile.mkdtemp(dir=tmp_path))))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(vigor_rl, "train", check)
    names = {}
    exec((FIRST + REWARD + AGENT).replace(MODEL, str(tiny_model)), names)
    assert len(list(tmp_path.glob("runs/*"))) == 3

    before, clients = set(psutil.Process().children()), []

    def serve_from_a_thread_that_ends(*arguments, serve=vigor_rl.serve, **settings):
        with ThreadPoolExecutor() as thread:
            clients.append(client := thread.submit(serve, *arguments, **settings).result())
        with pytest.raises(AllocatorError, match="401"), Client(client.url, "another") as stranger:
            stranger.engines()
        sdk = examples("docs/sdk.md", "python")[0]
        exec(re.sub(r"(?m)^client = .*", "", sdk), own := {"client": client})
        assert len(own["result"].groups) == 16
        [supervisor] = set(psutil.Process().children()) - before
        names["processes"] = [supervisor, *supervisor.children(recursive=True)]
        return client

    monkeypatch.setattr(vigor_rl, "serve", serve_from_a_thread_that_ends)
    exec(SERVE.replace("run.model_dir", repr(str(tiny_model))), names)
    _, custom = names["result"].groups
    # The batch has no seed, and about 1% of a random model's rollouts end in `<pad>`.
    texts = [without_final_tokens(each.text) for each in custom.rollouts]
    assert [each.reward for each in custom.rollouts] == [-len(text) / 100 for text in texts]
    assert any(texts)
    # An earlier test's child may have been reaped since.
    assert set(psutil.Process().children()) <= before and not clients[0].logs.exists()
    wait_until_gone(names["processes"])


class Licensed:
    def __call__(self, prompt, completions, data): ...

    def __reduce__(self):
        return int, ("no licence",)


def test_a_function_that_cannot_be_loaded_starts_no_service(tmp_path):
    config = {"model": "a/b", "data": [{"prompt": "?"}], "run.dir": tmp_path}
    with pytest.raises(vigor_rl.VigorError, match=r"rewards cannot be loaded.*no licence"):
        vigor_rl.train(config, {"correct": Licensed()})
    assert not (tmp_path / "logs").exists()


KILLED = """
import os, sys, time, vigor_rl
rewards = {"one": lambda prompt, completions, data: [1]}
client = vigor_rl.serve("any", rewards, url=sys.argv[1], verifier={"workers": 1})
if not (fork := os.fork()):  # It holds the same pipes open, and outlives its parent.
    sys.stdin.read()
    os._exit(0)
print(fork, flush=True)
time.sleep(500)
"""


def test_a_killed_caller_leaves_no_process_and_no_pickle(tmp_path):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    options["env"] = os.environ | {"TMPDIR": str(tmp_path)}
    with (
        SimulatedEngine().in_thread() as engine,
        running([sys.executable, "-c", KILLED, engine.url], **options) as caller,
        caller.stdin,
    ):
        fork = int(caller.stdout.readline())
        processes = [p for p in psutil.Process(caller.pid).children(True) if p.pid != fork]
        assert len(processes) > 4 and list(tmp_path.rglob("*.pickle"))
        caller.send_signal(signal.SIGKILL)
        wait_until_gone(processes)
    assert not list(tmp_path.rglob("*.pickle"))
