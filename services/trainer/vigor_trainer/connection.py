"""The way to the allocator, and the wait until it has engines."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from vigor_client import AllocatorError, Client
from vigor_proto import Engine, VigorError
from vigor_trainer.config import Config

# A first start downloads the model, and vLLM compiles for minutes. The launcher sees a crash.
_STARTED_ENGINES_WAIT_S = 3600
_WATCH_EVERY_S = 20


def wait_for_engines(config: Config, urls: Sequence[str]) -> list[Engine]:
    started = config.starts_engines
    wanted = config.engine.replicas if started else 1
    patience = _STARTED_ENGINES_WAIT_S if started else config.run.wait_s
    deadline = time.monotonic() + patience
    with Client(
        urls, patience_s=patience if config.allocator.url else max(patience, 120)
    ) as client:
        while True:
            engines = client.engines()
            # Not only the ready ones: an earlier run may have left them asleep, or out.
            if sum(e.model is not None and e.state != "joining" for e in engines) >= wanted:
                return engines
            if time.monotonic() > deadline:
                found = "; ".join(map(_condition, engines)) or "it was given none"
                raise VigorError(
                    f"the allocator has no working engine after {patience:g} s: {found} "
                    "(run.wait_s sets the wait)"
                )
            time.sleep(0.2)


@contextlib.contextmanager
def watching_engines(urls: Sequence[str], warn: Callable[[str], None]) -> Iterator[None]:
    """The allocator retries quietly until a batch's deadline, so say why a run stands still."""
    done = threading.Event()

    def watch() -> None:
        with Client(urls, patience_s=_WATCH_EVERY_S) as client:
            while not done.wait(_WATCH_EVERY_S):
                with contextlib.suppress(AllocatorError):
                    for engine in client.engines():
                        if engine.state == "out":
                            warn(_condition(engine))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _condition(engine: Engine) -> str:
    reason = f": {engine.reason}" if engine.reason else ""
    return f"the engine {engine.url} is {engine.state}{reason}"
