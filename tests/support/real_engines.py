"""Real vLLM and SGLang servers, from the environments that tests/real_engines/install.sh makes."""

import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import psutil
import tomli_w

from tests.support.processes import ROOT, VIGOR, Server, free_port, wait_until
from vigor_cli.stack.launches import engine_launch
from vigor_trainer.config.services import EngineConfig

ENVIRONMENTS = Path(os.environ.get("VIGOR_ENGINES_CACHE", ROOT / ".cache/engines"))
READY_PATHS = {"vllm": "/health", "sglang": "/ready"}
PLUGIN = "tests.support.noise_reward:noise"


def engine_section(kind):
    env = {
        # Kept bytecode halves every start after the first.
        "PYTHONDONTWRITEBYTECODE": "",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # One process fewer to start.
        "DO_NOT_TRACK": "1",
    }
    if kind == "sglang":
        env["PYTHONPATH"] = str(ROOT / "tests/real_engines/unpinned")
    return {"kind": kind, "python": str(ENVIRONMENTS / kind / "bin/python"), "env": env}


def real_engine(kind, model, lora=None, **settings):
    """Not yet started. It has the very command that `vigor train` would give it."""
    config = EngineConfig(**engine_section(kind), **settings)
    launch = engine_launch(config, str(model), free_port(), gpus=[], lora=lora)
    return Server(launch.command, launch.port, launch.env, READY_PATHS[kind])


def counted(server, metric):
    """The sum of one of the server's own Prometheus metrics, named without its `kind:` prefix."""
    text = httpx.get(f"{server.url}/metrics", timeout=60, follow_redirects=True).text
    return sum(map(float, re.findall(rf"^(?:vllm|sglang):{metric}{{.*}} (\S+)$", text, re.M)))


class Training:
    """`vigor train` on a task that a random model has mixed rewards on. It starts at once."""

    def __init__(self, folder, model, steps, **sections):
        folder.mkdir(exist_ok=True)
        rows = [json.dumps({"prompt": f"Say {number} letters:"}) for number in range(32)]
        (folder / "train.jsonl").write_text("\n".join(rows))
        config = {
            "run": {"dir": str(folder / "run"), "steps": steps},
            "model": {"name": str(model)},
            "data": {"train": "train.jsonl", "task": {"type": "custom", "name": "noise"}},
            "batch": {"prompts": 8},
            "sampling": {"max_tokens": 8, "temperature": 0.8},
            # Each step moves logprobs by far more than the tolerance, so old weights would show.
            "optimizer": {"lr": 3e-3},
            **sections,
        }
        (folder / "config.toml").write_text(tomli_w.dumps(config))
        self.run_dir = folder / "run"
        self.descendants = set()
        self._log = folder / "output.log"
        with self._log.open("w") as log:
            command = ["setpriv", "--pdeathsig", "KILL", *VIGOR, "train", folder / "config.toml"]
            self.process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # Not SIGINT, which a shell's background job ignores.
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        self.process.kill()

    def has_ended(self):
        """Also notes the processes that it has started by now."""
        if self.process.poll() is None:
            self.descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.process.returncode is not None

    def has_left_nothing(self):
        return not any(map(_is_alive, self.descendants))

    def output(self):
        return self._log.read_text()

    def steps(self):
        file = self.run_dir / "metrics.jsonl"
        whole_lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [line for line in map(json.loads, whole_lines) if line["step"]]

    def go_on_for(self, steps):
        goal = len(self.steps()) + steps

        def has_arrived():
            assert self.process.poll() is None, self.output()
            return len(self.steps()) >= goal

        wait_until(has_arrived, f"step {goal}", timeout=300)

    def assert_logprobs_matched(self):
        for step in self.steps():
            assert step["grad_norm"] > 0, step
            assert step["logprob_gap_max"] < 1e-3, step
        return max(step["logprob_gap_max"] for step in self.steps())


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
