"""An OpenEnv server as an environment. Only its WebSocket keeps state between steps."""

import asyncio
import contextlib
import json
import random
from typing import Any

import aiohttp
import msgspec

from vigor_proto.errors import VigorError

_CONNECT_S = 30
_LONGEST_PAUSE_S = 2.0
# Far above any context, so that a long observation is an overflow and not an outage.
_LARGEST_MESSAGE_BYTES = 256 * 2**20


class OpenEnvSession:
    """An action with one text field is the reply itself. Any other is asked for as JSON."""

    def __init__(self, url: str) -> None:
        self._root = url.rstrip("/").removesuffix("/ws")
        self._http: aiohttp.ClientSession | None = None

    async def reset(self, seed: int, data: Any) -> str:
        self._http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(connect=_CONNECT_S))
        try:
            async with self._http.get(f"http{self._root.removeprefix('ws')}/schema") as response:
                response.raise_for_status()
                schema = (await response.json())["action"]
            shown = await self._open({**(data if isinstance(data, dict) else {}), "seed": seed})
        except aiohttp.ClientError as error:
            raise ConnectionError(f"the OpenEnv server at {self._root}: {error}") from None
        schema.get("properties", {}).pop("metadata", None)
        self._field = _only_text_field(schema)
        if self._field:
            return shown
        wanted = {key: schema[key] for key in ("properties", "required", "$defs") if key in schema}
        return f"{shown}\n\nReply with a JSON object that fits this schema: {json.dumps(wanted)}"

    async def step(self, text: str) -> tuple[str, Any, bool]:
        found = text[max(text.find("{"), 0) : text.rfind("}") + 1]
        try:
            action = {self._field: text} if self._field else msgspec.json.decode(found)
        except (msgspec.DecodeError, RecursionError):
            return "error: the reply holds no JSON object", 0, False
        kind, data = await self._ask("step", action)
        if kind == "observation":
            return _shown(data["observation"]), data["reward"], data["done"]
        if data.get("code") == "VALIDATION_ERROR":
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in data.get("errors", ()))
            return f"error: {'; '.join(faults)}", 0, False
        raise VigorError(f"the OpenEnv server's step failed: {data.get('message')}")

    async def close(self) -> None:
        if self._http:
            await self._http.close()

    async def _open(self, arguments: dict[str, Any]) -> str:
        """Waits for a free session, for as long as the episode's timeout allows."""
        assert self._http is not None
        pause = 0.05
        while True:
            self._socket = await self._http.ws_connect(
                f"{self._root}/ws", heartbeat=_CONNECT_S, max_msg_size=_LARGEST_MESSAGE_BYTES
            )
            self._receive_next()
            kind, data = await self._ask("reset", arguments)
            if kind == "observation":
                return _shown(data["observation"])
            await self._socket.close()
            if data.get("code") != "CAPACITY_REACHED":
                raise VigorError(f"the OpenEnv server's reset failed: {data.get('message')}")
            await asyncio.sleep(pause * random.uniform(1, 2))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    async def _ask(self, kind: str, data: Any) -> tuple[str, dict[str, Any]]:
        # A full server sends its error and closes at once. The error can still be read.
        with contextlib.suppress(ConnectionError):
            await self._socket.send_json({"type": kind, "data": data})
        message = await self._receiving
        if message.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionError(f"the OpenEnv server at {self._root} closed the session")
        self._receive_next()
        reply = message.json()
        return reply["type"], reply["data"]

    def _receive_next(self) -> None:
        """aiohttp answers pings only while it receives, and uvicorn drops a client after 40 s."""
        self._receiving = asyncio.create_task(self._socket.receive())


def _only_text_field(schema: dict[str, Any]) -> str | None:
    properties = schema.get("properties", {})
    names = schema.get("required") or list(properties)
    return names[0] if len(names) == 1 and properties[names[0]].get("type") == "string" else None


def _shown(observation: dict[str, Any]) -> str:
    """Metadata is for the trainer, and may hold the answer."""
    fields = {key: value for key, value in observation.items() if key != "metadata"}
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only
    return json.dumps(fields, ensure_ascii=False)
