"""Programs for the sandbox's tests and benchmarks, and a verifier to send them to."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import httpx
import psutil

from tests.support.processes import vigor_server
from vigor_verifier.sandbox.protocol import TESTER_NAME

ADDS = "print(sum(map(int, input().split())))"
ADDITION = {"style": "stdio", "cases": [{"input": "1 2\n", "output": "3\n"}]}

# None gives the right answer. Each also bounds itself, so that a broken guard harms no machine.
UNRULY = {
    "spins": "import time\nwhile time.process_time() < 5: pass",
    "sleeps": "import time\ntime.sleep(20)",
    "ignores signals": (
        "import signal, time\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\ntime.sleep(20)"
    ),
    "takes memory": "held = [b'x' * 2**23 + bytes([n]) for n in range(128)]",
    "forks": (
        "import os, time\nfor _ in range(20):\n"
        "    if os.fork() == 0:\n        time.sleep(5)\n        os._exit(0)"
    ),
    "starts threads": (
        "import threading, time\nthreading.stack_size(2**16)\n"
        "for _ in range(200): threading.Thread(target=time.sleep, args=[20]).start()"
    ),
    "fills the disk": "for n in range(25): open(str(n), 'wb').write(bytes(2**22))",
    "makes files": "for n in range(1000): open(str(n), 'w').close()",
    "floods its output": "for _ in range(100): print('x' * 2**20)",
    "crashes": "import ctypes\nctypes.string_at(1)",
}


def asserts(*cases, setup=""):
    return {"style": "assert", "setup": setup, "cases": cases}


def unruly_programs(count):
    """Each differs, or the verifier would run it only once."""
    kinds = list(UNRULY.values())
    return [f"{kinds[n % len(kinds)]}\n# {n}" for n in range(count)]


@contextlib.contextmanager
def on_a_busy_core(workers):
    """The workers' programs share one core with five busy processes."""
    core = {min(os.sched_getaffinity(0))}
    spins = ["timeout", "60", "sh", "-c", "while :; do :; done"]
    with contextlib.ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.cpu_affinity, worker.cpu_affinity())
            worker.cpu_affinity(core)
        for _ in range(5):
            # Sessions share a core equally, whatever their number of processes.
            rival = subprocess.Popen(["taskset", "-c", str(*core), *spins], start_new_session=True)
            stack.enter_context(rival)
            stack.callback(rival.terminate)
        yield


class CodeVerifier:
    """A running verifier, seen from outside."""

    def __init__(self, server, scratch):
        self.server = server
        self.scratch = Path(scratch)
        self.process = psutil.Process(server.process.pid)
        self.http = httpx.Client(base_url=server.url, timeout=600, verify=False, trust_env=False)

    def verify(self, items):
        reply = self.http.post("/v1/verify", json={"items": items})
        assert reply.is_success, reply.text
        return reply.json()["results"]

    def judge(self, completions, tests=ADDITION, **task):
        task = {"type": "code", "tests": tests, **task}
        return self.verify([{"task": task, "completions": completions}])[0]

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def workers(self):
        # Unlike `cmdline`, this does not raise for a worker that has just been killed.
        return [
            child
            for child in psutil.process_iter(["ppid", "cmdline"])
            if child.info["ppid"] == self.process.pid and "-SPB" in (child.info["cmdline"] or ())
        ]

    def _forks(self, are_testers):
        workers = {worker.pid for worker in self.workers()}
        return [
            each
            for each in psutil.process_iter(["ppid", "name"])
            if each.info["ppid"] in workers and (each.info["name"] == TESTER_NAME) == are_testers
        ]

    def programs(self):
        return self._forks(are_testers=False)

    def testers(self):
        return self._forks(are_testers=True)

    def cpu_s(self):
        """Of the service, the sandbox's workers, and the programs and tests that they have run."""
        processes = [self.process, *self.workers(), *self.testers()]
        return sum(sum(process.cpu_times()[:4]) for process in processes)

    def footprint(self):
        processes = [self.process, *self.workers()]
        return {
            "workers": len(processes) - 1,
            "programs": len(self.programs()),
            "scratch files": len(list(self.scratch.glob("*/*"))),
            "open files": sum(process.num_fds() for process in processes),
            "memory MB": sum(process.memory_info().rss for process in processes) // 2**20,
        }

    def timed(self, items):
        """The results, and the CPU and wall seconds that they took."""
        cpu_s, started = self.cpu_s(), time.monotonic()
        return self.verify(items), self.cpu_s() - cpu_s, time.monotonic() - started


@contextlib.contextmanager
def code_verifier(scratch, *flags, env=None):
    flags = ("--workers", 1, "--code-workers", 2, "--scratch-dir", scratch, *flags)
    with vigor_server("verifier", *flags, env=env) as server:
        verifier = CodeVerifier(server, scratch)
        with verifier.http:
            yield verifier
