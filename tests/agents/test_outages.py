"""What counts as an outage beside an agent, and what must not cause one."""

import asyncio
import errno
import threading

import pytest
import uvloop
from aiohttp import WSMsgType, web
from aiohttp.test_utils import RawTestServer

from vigor_agents import Episode
from vigor_agents.errors import is_outage
from vigor_agents.loops.environment import EnvironmentLoop
from vigor_agents.loops.openenv import OpenEnvSession
from vigor_agents.loops.spec import AgentSpec
from vigor_agents.workers.pool import Worker, WorkerDied


def episode_at(url):
    return Episode(url, "key", "policy", [], {}, seed=0)


def test_an_outage_is_found_inside_a_group_and_by_its_errno():
    assert is_outage(ExceptionGroup("tasks", [KeyError(), ConnectionResetError()]))
    assert is_outage(OSError(errno.EHOSTUNREACH, "No route to host"))
    missing = FileNotFoundError(errno.ENOENT, "No such file")
    missing.__cause__ = missing
    assert not is_outage(ExceptionGroup("tasks", [missing]))


@pytest.mark.parametrize(
    ("scheme", "status", "body", "error", "cause"),
    [
        ("http", 502, "Bad Gateway", ConnectionError, "answered 502"),
        ("http", 404, '{"detail": "no such route"}', ValueError, "no such route"),
        ("https", 200, "{}", ConnectionError, "SSL"),
    ],
)
async def test_chat_names_a_failure_that_is_no_refusal(scheme, status, body, error, cause):
    async def answer(_):
        return web.Response(status=status, text=body)

    async with RawTestServer(answer) as server:
        with pytest.raises(error, match=cause):
            await asyncio.to_thread(episode_at(f"{scheme}://127.0.0.1:{server.port}/v1").chat, [])


async def test_an_openenv_session_answers_pings_while_the_model_writes():
    answered = threading.Event()

    async def serve(request):
        if request.path == "/schema":
            return web.json_response({"action": {"properties": {"text": {"type": "string"}}}})
        await (session := web.WebSocketResponse(autoping=False)).prepare(request)
        async for message in session:
            if message.type == WSMsgType.PONG:
                answered.set()
                continue
            data = {"observation": {"text": "Go."}, "reward": 1, "done": True}
            await session.send_json({"type": "observation", "data": data})
            await session.ping()
        return session

    class SlowModel(Episode):
        def chat(self, messages):
            assert answered.wait(30)
            return {"role": "assistant", "content": "Gone."}

    async with RawTestServer(serve) as server:
        play = EnvironmentLoop(f"ws://127.0.0.1:{server.port}")
        assert await asyncio.to_thread(play, SlowModel("", "", "", [], {}, seed=0)) == 1


@pytest.mark.parametrize("reply", ["{", '{"a": NaN}', r'{"a": "\ud83d"}'])
async def test_an_openenv_server_gets_only_json_that_it_can_send_back(reply):
    session = OpenEnvSession("ws://unused")
    session._field = None
    assert await session.step(reply) == ("error: the reply holds no JSON object", 0, False)


def test_an_episode_that_starts_as_its_worker_dies_is_told_of_the_death():
    async def start_late():
        worker = Worker(AgentSpec("builtins:repr", [], None, []), 60, None)
        await worker.loaded()
        worker._channel.transport.abort()
        await asyncio.sleep(0.05)
        with pytest.raises(WorkerDied):
            await worker.run(episode_at(""))

    uvloop.run(start_late())
