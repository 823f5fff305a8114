"""Runs any program as an agent. It reads the row on its input, and prints its result last."""

import asyncio
import json
import os
import shutil
import signal
import tempfile
from pathlib import Path
from subprocess import PIPE
from typing import Any

from vigor_agents.episode import Episode
from vigor_agents.tether import tethered
from vigor_proto.errors import VigorError

_KEPT_BYTES = 2**20
_SHOWN_CHARACTERS = 4000
_TEMPORARY_FAILURE = 75  # EX_TEMPFAIL, in sysexits.h.
_LINGER_S = 1


class Command:
    def __init__(self, arguments: list[str]) -> None:
        if shutil.which(arguments[0]) is None:
            raise VigorError(f"the agent's program {arguments[0]!r} was not found")
        self._arguments = arguments

    async def __call__(self, episode: Episode) -> Any:
        with tempfile.TemporaryDirectory(prefix="vigor-episode-") as folder:
            row, messages = Path(folder, "row.json"), Path(folder, "messages.json")
            row.write_text(json.dumps(episode.data) + "\n")
            messages.write_text(json.dumps(episode.messages))
            with row.open() as stdin:
                status, output, errors = await self._run(stdin, _environment(episode, messages))
        if status:
            # SIGKILL comes from outside, as when the machine runs out of memory.
            is_outage = status in (_TEMPORARY_FAILURE, -signal.SIGKILL)
            kind = ConnectionError if is_outage else VigorError
            raise kind(f"the agent's program ended with status {status}\n{errors.strip()}")
        return _result(output, needs_reward=episode.needs_reward)

    async def _run(self, stdin: Any, env: dict[str, str]) -> tuple[int, str, str]:
        output, errors = bytearray(), bytearray()
        async with tethered(self._arguments, stdin=stdin, stdout=PIPE, stderr=PIPE, env=env) as run:
            reading = asyncio.gather(_keep_end(run.stdout, output), _keep_end(run.stderr, errors))
            # `wait` would also wait for the pipes, which a process that it left behind may hold.
            while run.returncode is None and not reading.done():
                await asyncio.wait([reading], timeout=_LINGER_S)
            status = await run.wait() if run.returncode is None else run.returncode
        await asyncio.wait([reading], timeout=_LINGER_S)
        return status, _text(output), _text(errors)[-_SHOWN_CHARACTERS:]


def _environment(episode: Episode, messages: Path) -> dict[str, str]:
    return os.environ | {
        "OPENAI_BASE_URL": episode.base_url,
        "OPENAI_API_KEY": episode.api_key,
        "OPENAI_MODEL": episode.model,
        "ANTHROPIC_BASE_URL": episode.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": episode.api_key,
        "ANTHROPIC_MODEL": episode.model,
        "EPISODE_SEED": str(episode.seed),
        "EPISODE_MESSAGES": str(messages),
    }


async def _keep_end(stream: asyncio.StreamReader | None, kept: bytearray) -> None:
    while stream and (chunk := await stream.read(_KEPT_BYTES)):
        kept += chunk
        del kept[:-_KEPT_BYTES]


def _text(output: bytearray) -> str:
    return output.decode(errors="replace")


def _result(output: str, *, needs_reward: bool) -> Any:
    """The row's task says what the output is. Otherwise an answer of 42 could pass for a reward."""
    if not needs_reward:
        return output.strip() or None
    last = output.strip().rpartition("\n")[2]
    try:
        return json.loads(last) if last else None
    except ValueError:
        raise VigorError(
            f"the agent's program printed {last[:200]!r} last, "
            "not a number or a JSON object of parts"
        ) from None
