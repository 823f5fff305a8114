"""An OpenAI-compatible server on a real socket, which answers as told. It runs in a thread."""

import asyncio
import collections
import contextlib
import json
import threading
import time

from aiohttp import web


def opinion(score, reason="because"):
    return json.dumps({"score": score, "reason": reason})


def likes_please(request):
    return opinion(int("please" in request["messages"][-1]["content"]))


class MockJudge:
    """Each of `script` answers one call: with a text, or a `(status, body, headers)`."""

    def __init__(self, delay_s=0):
        self.url = None
        self.delay_s = delay_s
        self.reset()

    def reset(self):
        self.answer = likes_please
        self.script = collections.deque()
        self.requests, self.times, self.keys = [], [], set()
        self.running = self.most_running = 0
        self.quorum = 0
        """No call is answered until so many have been open at once."""

    @property
    def flags(self):
        return ["--judge-url", self.url, "--judge-model", "mock"]

    async def handle(self, request):
        if request.path != "/v1/chat/completions":
            return web.Response(status=404)
        self.requests.append(body := await request.json())
        self.times.append(time.monotonic())
        self.keys.add(request.headers.get("Authorization"))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await asyncio.sleep(self.delay_s)
            while self.most_running < self.quorum:
                await asyncio.sleep(0.05)
        finally:
            self.running -= 1
        answer = self.script.popleft() if self.script else self.answer(body)
        if isinstance(answer, tuple):
            return web.Response(status=answer[0], text=answer[1], headers=answer[2])
        message = {"role": "assistant", "content": answer}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})


@contextlib.contextmanager
def mock_judge(delay_s=0):
    judge, ready, loop = MockJudge(delay_s), threading.Event(), asyncio.new_event_loop()
    stop = asyncio.Event()

    async def serve():
        server = web.Server(judge.handle, handler_cancellation=True, access_log=None)
        listener = await loop.create_server(server, "127.0.0.1", 0, backlog=1024)
        judge.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        ready.set()
        await stop.wait()
        listener.close()
        await server.shutdown(0.1)

    thread = threading.Thread(target=loop.run_until_complete, args=[serve()], daemon=True)
    thread.start()
    assert ready.wait(60)
    try:
        yield judge
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join(60)
        loop.close()
