"""A real verifier with two workers and the tests' plugins, seen from outside."""

import contextlib
import json
import socket

import httpx
import psutil

from tests.support.processes import vigor_server

PLUGINS = [f"tests.support.reward_plugins:{name}" for name in ("as_told", "lengths", "hang")]


def math_item(answer, *completions, **task):
    return {"task": {"type": "math", "answer": answer, **task}, "completions": completions}


def custom_item(name, data, *completions, **item):
    task = {"type": "custom", "name": name, "data": data}
    return {"task": task, "completions": completions, **item}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class RunningVerifier:
    def __init__(self, server, http):
        self.server = server
        self.http = http

    def verify(self, *items):
        reply = self.http.post("/v1/verify", json={"items": items})
        assert reply.is_success, reply.text
        return reply.json()["results"]

    def rewards(self, item):
        return [verdict["reward"] for verdict in self.verify(item)[0]]

    def send_and_stay(self, *items):
        """The open connection of a request whose reply nobody reads."""
        body = json.dumps({"items": items}).encode()
        head = "POST /v1/verify HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        connection = socket.create_connection(("127.0.0.1", self.server.port), timeout=60)
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        return connection

    def metric(self, sample):
        lines = self.http.get("/metrics").text.splitlines()
        prefix = f"vigor_verifier_{sample} "
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))

    def math_workers(self):
        found = []
        for child in psutil.Process(self.server.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] if "math_worker" in " ".join(child.cmdline()) else []
        return found


@contextlib.contextmanager
def running_verifier(*flags):
    plugins = [part for plugin in PLUGINS for part in ("--plugin", plugin)]
    with (
        vigor_server("verifier", "--workers", 2, "--code-workers", 1, *plugins, *flags) as server,
        httpx.Client(base_url=server.url, timeout=300, verify=False, trust_env=False) as http,
    ):
        yield RunningVerifier(server, http)
