"""Both clients against a scripted server, which fails at exactly the point that a test names."""

import asyncio
import collections
import http.server
import json
import threading

import pytest

from tests.support.processes import free_port
from vigor_client import AllocatorError, AsyncClient, BatchFailed, BatchRestarted, Client
from vigor_proto import VigorError

TASK = {"type": "math", "answer": "1"}
BATCH = {"id": "b", "prompts": [{"id": name, "text": "?", "task": TASK} for name in "xy"]}
EXTERNAL = {"id": "b", "prompts": [{"id": "x", "text": "?", "task": {"type": "external"}}]}
SUMMARY = {"type": "summary", "status": "completed", "groups": 2, "rollouts": 0}
ASK = {"type": "reward_request", "prompt_id": "x", "index": 0, "text": "t", "token_ids": [1]}
ASK["finish_reason"] = "stop"


def accepted(attempt="one"):
    return 202, {"id": "b", "status": "queued", "attempt": attempt, "prompts": 2}


def refused(status, **members):
    return status, {"title": "", "status": status, "detail": "the cause", **members}


def policy(version, run=None):
    return 200, {"version": version, "run": run, "engines": []}


def group(seq, prompt_id, note=""):
    fixed = {"type": "group", "prompt_token_ids": [], "outcome": "kept", "rollouts": []}
    return {"seq": seq, "prompt_id": prompt_id, "metadata": {"note": note}, **fixed}


def lines(*records, rest=""):
    return 200, "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in records) + rest


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(f"{self.command} {self.path}")
        self.server.bodies.append(body)
        status, reply = self.server.script.popleft() if self.server.script else refused(418)
        self.send_response(status)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen, server.bodies = collections.deque(), [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["sync", "async"])
def run(request, server):
    def blocking(*arguments, url=server.url):
        with Client(url) as client:
            return client.run(*arguments)

    async def awaiting(*arguments, url=server.url):
        async with AsyncClient(url) as client:
            return await client.run(*arguments)

    return blocking if request.param == "sync" else lambda *a, **k: asyncio.run(awaiting(*a, **k))


def test_a_cut_stream_resumes_after_its_last_whole_line(server, run):
    first = lines({"type": "from the future"}, group(1, "y", "a\u2028b"), rest='{"type": "gro')
    server.script += [accepted(), first, refused(503), lines(group(2, "x"), SUMMARY)]
    result = run(BATCH)
    assert [(g.prompt_id, g.metadata["note"]) for g in result.groups] == [
        ("x", ""),
        ("y", "a\u2028b"),
    ]
    assert server.seen[-1] == "GET /v1/batches/b/groups?after=1&attempt=one"


def test_a_dead_replica_and_a_full_one_are_outlasted_with_one_id(server, run):
    server.script += [refused(429), (502, "<html>"), (500, "Server Error"), accepted()]
    server.script += [lines(group(1, "x"), group(2, "y"), SUMMARY)]
    run({"prompts": BATCH["prompts"]}, url=[f"http://127.0.0.1:{free_port()}", server.url])
    (sent,) = {json.loads(body)["id"] for body in server.bodies[:4]}
    assert sent


def test_two_attempts_are_never_mixed(server, run):
    server.script += [accepted(), lines(group(1, "x", "old")), refused(404), accepted("two")]
    server.script += [lines(group(1, "y", "new"), group(2, "x", "new"), SUMMARY)]
    assert [g.metadata["note"] for g in run(BATCH).groups] == ["new", "new"]
    assert server.seen[-1].endswith("after=0&attempt=two")


def test_groups_that_were_lost_and_closed_again_are_not_mixed_in(server, run):
    server.script += [accepted(), lines(group(1, "x", "old")), lines(group(2, "x"), SUMMARY)]
    server.script += [accepted(), lines(group(1, "y", "new"), group(2, "x", "new"), SUMMARY)]
    assert [g.metadata["note"] for g in run(BATCH).groups] == ["new", "new"]


def test_a_stream_says_when_what_it_gave_is_void(server):
    server.script += [accepted(), lines(group(1, "x")), refused(410)]
    with pytest.raises(BatchRestarted), Client(server.url).stream(BATCH) as groups:
        list(groups)
    assert not any(call.startswith("DELETE") for call in server.seen)


def test_a_lost_policy_is_set_again(server):
    server.script += [
        policy(3, "r"),
        accepted(),
        lines({"type": "ping"}),
        policy(0),
        policy(3, "r"),
    ]
    server.script += [lines(group(1, "x"), group(2, "y"), SUMMARY)]
    with Client(server.url) as client:
        client.set_policy({"version": 3, "path": "/w", "run": "r"})
        client.run(BATCH)
    assert server.seen[4] == "PUT /v1/policy"
    assert server.bodies[4] == server.bodies[0]


def test_a_lost_policy_that_was_only_declared_is_an_error(server):
    server.script += [policy(3), accepted(), refused(404), policy(0)]
    with Client(server.url) as client, pytest.raises(AllocatorError, match="lost policy version 3"):
        client.set_policy({"version": 3})
        client.run(BATCH)


def test_leaving_early_cancels(server):
    server.script += [accepted(), lines(group(1, "x")), (200, {})]
    with Client(server.url).stream(BATCH) as groups:
        assert next(groups).prompt_id == "x"
    assert server.seen[-1] == "DELETE /v1/batches/b"


@pytest.mark.parametrize(
    ("script", "error", "cause"),
    [
        ([refused(422)], AllocatorError, "422: the cause"),
        ([(200, "<html>")], AllocatorError, "not an allocator"),
        ([accepted(), lines(SUMMARY | {"status": "failed", "error": "late"})], BatchFailed, "late"),
        ([accepted(), lines(group(2, "x"))], AllocatorError, "group 2 followed 0"),
        ([accepted(), refused(404)] * 4, AllocatorError, "--redis"),
    ],
)
def test_a_lasting_failure_names_its_cause(server, run, script, error, cause):
    server.script += script
    with pytest.raises(error, match=cause):
        run(BATCH)


def test_patience_ends():
    with pytest.raises(AllocatorError, match="cannot reach"):
        Client(f"http://127.0.0.1:{free_port()}", patience_s=0.1).policy()


def test_rewards_run_once_on_the_callers_thread(server, run):
    threads = []

    def rewards(requests):
        threads.extend(threading.current_thread() for _ in requests)
        return [0.5] * len(requests)

    server.script += [accepted(), lines(ASK), (204, ""), lines(ASK), (204, "")]
    server.script += [lines(group(1, "x"), SUMMARY)]
    run(EXTERNAL, rewards)
    assert threads == [threading.current_thread()]
    assert server.bodies[2] == server.bodies[4]
    [answer] = json.loads(server.bodies[2])["rewards"]
    assert answer.items() >= {"prompt_id": "x", "index": 0, "reward": 0.5}.items()


@pytest.mark.parametrize(
    ("rewards", "cause"),
    [(None, "rewards="), (lambda _: [], "0 values"), (lambda _: [1e999], "inf")],
)
def test_a_faulty_reward_function_is_named(server, run, rewards, cause):
    server.script += [accepted(), lines(ASK)]
    with pytest.raises(VigorError, match=cause):
        run(EXTERNAL, rewards)


def test_a_large_test_set_is_sent_only_when_asked_for(server):
    tests = {"style": "stdio", "cases": [{"input": "1" * 20_000, "output": ""}]}
    batch = {"prompts": [{"id": "x", "text": "?", "task": {"type": "code", "tests": tests}}]}
    server.script += [accepted()]
    with Client(server.url) as client:
        client.submit(batch)
        sha256 = json.loads(server.bodies[0])["prompts"][0]["task"]["tests"]["sha256"]
        server.script += [refused(409, missing_test_sets=[sha256]), (204, ""), accepted()]
        client.submit(batch)
    assert [len(body) > 20_000 for body in server.bodies] == [False, False, True, False]
    assert (server.seen[2], json.loads(server.bodies[2])) == (f"PUT /v1/test-sets/{sha256}", tests)
