"""The asynchronous client."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, ClassVar, Self
from urllib.parse import quote

from vigor_client._connection import Connection
from vigor_client._io import AsyncIo, Io
from vigor_client._reader import BatchResult, Reader, RewardFunction
from vigor_client._retries import RetrySettings, log_wait
from vigor_client._session import Session
from vigor_client._submission import Submission, prepare, validated
from vigor_proto import (
    Batch,
    BatchProgress,
    Engine,
    Group,
    PlanReply,
    PlanRequest,
    Policy,
    PolicyUpdate,
    Summary,
)
from vigor_proto.policy import Engines, LeaseRequest, NewEngine

DEFAULT_URL = "http://127.0.0.1:8700"
DEFAULT_SILENCE_S = 15


class AsyncGroupStream:
    """A batch's groups, each once, as they become final. Leaving early cancels the batch."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._groups = reader.groups()

    @property
    def id(self) -> str:
        return self._reader.id

    @property
    def summary(self) -> Summary | None:
        """Set once the stream has ended."""
        return self._reader.summary

    def __aiter__(self) -> AsyncIterator[Group]:
        return self._groups

    async def aclose(self) -> None:
        await self._groups.aclose()
        await self._reader.abandon()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class AsyncClient:
    """`Client` for asyncio, with the same methods."""

    _make_io: ClassVar[Callable[..., Io]] = AsyncIo

    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        api_key: str | None = None,
        patience_s: float = 120,
        silence_s: float = DEFAULT_SILENCE_S,
        on_wait: Callable[[str], None] = log_wait,
    ) -> None:
        settings = RetrySettings(patience_s, silence_s, on_wait)
        self._connection = Connection(type(self)._make_io, url, api_key, settings)
        self._session = Session(self._connection)

    async def run(
        self, batch: Batch | Mapping[str, Any], rewards: RewardFunction | None = None
    ) -> BatchResult:
        return await Reader(self._session, self._prepare(batch), rewards).collect()

    async def stream(
        self, batch: Batch | Mapping[str, Any], rewards: RewardFunction | None = None
    ) -> AsyncGroupStream:
        reader = Reader(self._session, self._prepare(batch), rewards)
        await reader.start()
        return AsyncGroupStream(reader)

    async def submit(self, batch: Batch | Mapping[str, Any]) -> BatchProgress:
        return await self._session.submit(self._prepare(batch))

    def _prepare(self, batch: Batch | Mapping[str, Any]) -> Submission:
        return prepare(batch, self._session.run)

    async def progress(self, batch_id: str) -> BatchProgress:
        path = f"/v1/batches/{quote(batch_id, safe='')}"
        return BatchProgress.model_validate(await self._connection.call("GET", path))

    async def cancel(self, batch_id: str) -> None:
        await self._connection.call("DELETE", f"/v1/batches/{quote(batch_id, safe='')}")

    async def plan(self, request: PlanRequest | Mapping[str, Any]) -> PlanReply:
        body = validated(PlanRequest, request)
        return PlanReply.model_validate(await self._connection.call("POST", "/v1/plan", body))

    async def policy(self) -> Policy:
        return await self._session.policy()

    async def set_policy(self, update: PolicyUpdate | Mapping[str, Any]) -> Policy:
        return await self._session.set_policy(validated(PolicyUpdate, update))

    async def begin_run(self, run: str, owner: str | None = None) -> None:
        await self._session.begin_run(validated(LeaseRequest, {"run": run, "owner": owner}))

    async def end_run(self) -> None:
        await self._session.end_run()

    async def engines(self) -> list[Engine]:
        return Engines.model_validate(await self._connection.call("GET", "/v1/engines")).engines

    async def add_engine(self, url: str) -> Engine:
        reply = await self._connection.call("POST", "/v1/engines", NewEngine(url=url))
        return Engine.model_validate(reply)

    async def remove_engine(self, engine_id: str) -> None:
        await self._connection.call("DELETE", f"/v1/engines/{quote(engine_id, safe='')}")

    async def sleep_engines(self) -> None:
        await self._connection.call_until_done(
            "POST", "/v1/engines/sleep", None, "the engines to sleep"
        )

    async def wake_engines(self) -> None:
        await self._connection.call_until_done(
            "POST", "/v1/engines/wake", None, "the engines to wake"
        )

    async def aclose(self) -> None:
        await self.end_run()
        await self._connection.io.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
