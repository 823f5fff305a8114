"""Calls async reward functions, many at once. `concurrent_pool` describes the messages."""

import asyncio
import json
from typing import Any, BinaryIO

from vigor_service.user_code import users_traceback
from vigor_verifier.workers.child import send, start
from vigor_verifier.workers.plugins import Job, Plugin, load_plugins


async def _serve(plugins: dict[str, Plugin], jobs: BinaryIO, replies: BinaryIO) -> None:
    loop, lines = asyncio.get_running_loop(), asyncio.StreamReader(limit=2**40)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), jobs)
    running: dict[int, asyncio.Task[None]] = {}

    async def run(number: int, job: Job) -> None:
        reply = await _answer(plugins[job["name"]], job)
        if running.pop(number, None):
            send(replies, {"id": number, "reply": reply})

    async for line in lines:
        message = json.loads(line)
        number, job = message["id"], message.get("job")
        if job is None:
            if abandoned := running.pop(number, None):
                abandoned.cancel()
            continue
        running[number] = loop.create_task(run(number, job))
        # Let it run to its first `await`. A function that blocks then gets no second job meanwhile.
        await asyncio.sleep(0)
        send(replies, {"id": number})


async def _answer(plugin: Plugin, job: Job) -> dict[str, Any]:
    limit = asyncio.timeout(job["timeout_s"])
    try:
        async with limit:
            returned = await plugin.call(job)
        return plugin.reply(job, returned)
    except BaseException as error:  # `sys.exit()` in a function is a failure like any other.
        if not limit.expired():
            return {"error": users_traceback(error)}
        # The cancellation's traceback shows where the function was waiting.
        return {"hung_at": users_traceback(error.__cause__ or error).partition("\n")[2]}


if __name__ == "__main__":
    asyncio.run(_serve(*start(load_plugins)))
