"""The blocking client: the asynchronous one's code, run to its end on the calling thread."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from vigor_client._async import DEFAULT_SILENCE_S, DEFAULT_URL, AsyncClient, AsyncGroupStream
from vigor_client._io import BlockingIo, finish
from vigor_client._reader import BatchResult, RewardFunction
from vigor_client._retries import log_wait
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


class _NeverSuspends(AsyncClient):
    _make_io = BlockingIo


class GroupStream:
    """A batch's groups, each once, as they become final. Leaving early cancels the batch."""

    def __init__(self, stream: AsyncGroupStream) -> None:
        self._stream = stream

    @property
    def id(self) -> str:
        return self._stream.id

    @property
    def summary(self) -> Summary | None:
        """Set once the stream has ended."""
        return self._stream.summary

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Group:
        try:
            return finish(anext(aiter(self._stream)))
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        finish(self._stream.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client:
    """Talks to an allocator, or to several replicas of one. Threads may share it.

    A request that fails temporarily is retried, on the next replica, for `patience_s` seconds.
    A replica that is silent for `silence_s` has failed. During a long wait, `on_wait` is told its
    cause now and then. The API key defaults to `VIGOR_API_KEY`.
    """

    def __init__(
        self,
        url: str | Sequence[str] = DEFAULT_URL,
        api_key: str | None = None,
        patience_s: float = 120,
        silence_s: float = DEFAULT_SILENCE_S,
        on_wait: Callable[[str], None] = log_wait,
    ) -> None:
        self._client = _NeverSuspends(url, api_key, patience_s, silence_s, on_wait)

    def run(
        self, batch: Batch | Mapping[str, Any], rewards: RewardFunction | None = None
    ) -> BatchResult:
        """Submits a batch and waits for all its groups. `rewards` scores `external` tasks."""
        return finish(self._client.run(batch, rewards))

    def stream(
        self, batch: Batch | Mapping[str, Any], rewards: RewardFunction | None = None
    ) -> GroupStream:
        """Submits a batch now. Iterating may raise `BatchFailed` or `BatchRestarted`."""
        return GroupStream(finish(self._client.stream(batch, rewards)))

    def submit(self, batch: Batch | Mapping[str, Any]) -> BatchProgress:
        """Starts a batch. Give it an `id` to read it later with `run` or `stream`."""
        return finish(self._client.submit(batch))

    def progress(self, batch_id: str) -> BatchProgress:
        return finish(self._client.progress(batch_id))

    def cancel(self, batch_id: str) -> None:
        finish(self._client.cancel(batch_id))

    def plan(self, request: PlanRequest | Mapping[str, Any]) -> PlanReply:
        """How many more rollouts each prompt needs, given its rewards so far."""
        return finish(self._client.plan(request))

    def policy(self) -> Policy:
        return finish(self._client.policy())

    def set_policy(self, update: PolicyUpdate | Mapping[str, Any]) -> Policy:
        """Returns once the engines hold that version. Its `run` becomes this client's."""
        return finish(self._client.set_policy(update))

    def begin_run(self, run: str, owner: str | None = None) -> None:
        """Makes `run` this client's, or raises `AllocatorError` if another run is alive.

        A run that has died is waited for, 20 s at most, unless it had the same `owner`.
        """
        finish(self._client.begin_run(run, owner))

    def end_run(self) -> None:
        """Leaves the pool to the next run, as `close` does."""
        finish(self._client.end_run())

    def engines(self) -> list[Engine]:
        return finish(self._client.engines())

    def add_engine(self, url: str) -> Engine:
        return finish(self._client.add_engine(url))

    def remove_engine(self, engine_id: str) -> None:
        finish(self._client.remove_engine(engine_id))

    def sleep_engines(self) -> None:
        """Has the engines give up their GPU memory, until `wake_engines` or `set_policy`."""
        finish(self._client.sleep_engines())

    def wake_engines(self) -> None:
        finish(self._client.wake_engines())

    def close(self) -> None:
        finish(self._client.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
