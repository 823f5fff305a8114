import asyncio
import contextlib
import os

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from vigor_agents import Episode, connections


@pytest.fixture
async def episode():
    """The model's message is the port that the request came from."""

    async def answer(request):
        if (await request.json())["messages"]:
            return web.json_response({"detail": "refused"}, status=422)
        port = request.transport.get_extra_info("peername")[1]
        return web.json_response({"choices": [{"message": port}]})

    async with RawTestServer(answer) as server:
        yield Episode(f"http://127.0.0.1:{server.port}/v1", "key", "policy", [], {}, seed=0)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(connections, "CLIENT_KEEP_ALIVE_S", 600)


async def test_a_connection_is_kept_until_it_is_old_or_was_refused(episode, monkeypatch):
    def ports():
        first, again = episode.chat([]), episode.chat([])
        with contextlib.suppress(ValueError):
            episode.chat([{}])
        after_refusal = episode.chat([])
        monkeypatch.setattr(connections, "CLIENT_KEEP_ALIVE_S", 0)
        return first, again, after_refusal, episode.chat([])

    first, again, after_refusal, later = await asyncio.to_thread(ports)
    assert first == again != after_refusal != later


async def test_a_forked_child_leaves_its_parents_connection_alone(episode):
    def childs_status():
        port = episode.chat([])
        if (child := os.fork()) == 0:
            try:
                os._exit(episode.chat([]) == port)
            finally:
                os._exit(2)
        return os.waitpid(child, 0)[1]

    assert await asyncio.to_thread(childs_status) == 0
