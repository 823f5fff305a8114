"""The way to the allocator, and the wait until it has engines."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from vigor_client import AllocatorError, Client
from vigor_proto import BatchProgress, Engine, Policy, VigorError
from vigor_trainer.config import Config
from vigor_trainer.engine_checks import is_prepared, unmet_settings, why_too_short

# A first start downloads the model, and vLLM compiles for minutes. The launcher sees a crash.
_STARTED_ENGINES_WAIT_S = 3600
_WATCH_EVERY_S = 15
_LOST_WEIGHTS = (
    "every engine has lost policy version {version}, which was broadcast and has no folder to load "
    "again; the run stops, and a resume sends the weights anew"
)


def patient_client(config: Config, urls: Sequence[str], warn: Callable[[str], None]) -> Client:
    """Outlasts an outage for as long as a batch would, and says what it waits for."""
    silence_s = config.allocator.silence_s
    return Client(urls, patience_s=config.batch.deadline_s, silence_s=silence_s, on_wait=warn)


def wait_for_allocator(config: Config, urls: Sequence[str]) -> None:
    """It may start after the trainer, but a wrong URL must fail sooner than an outage would."""
    if config.allocator.url:
        with Client(urls, patience_s=config.run.wait_s) as client:
            client.engines()


def wait_for_engines(
    config: Config, urls: Sequence[str], warn: Callable[[str], None] = lambda message: None
) -> list[Engine]:
    """Refuses engines that would cut the config's completions, and warns of other differences."""
    started, prepared = config.starts_engines, is_prepared("engine")
    # An engine that shares the GPUs must have started before the trainer takes their memory.
    wanted = config.engine.replicas if started or (prepared and config.engine.colocate) else 1
    patience = _STARTED_ENGINES_WAIT_S if started else config.run.wait_s
    deadline = time.monotonic() + patience
    with Client(
        urls, patience_s=patience if config.allocator.url else max(patience, 120)
    ) as client:
        while True:
            engines = client.engines()
            # Not only the ready ones: an earlier run may have left them asleep, or out.
            known = [e for e in engines if e.model is not None and e.state != "joining"]
            fitting = [engine for engine in known if not why_too_short(config, engine)]
            # The record of an engine that is out may be that of an earlier server at its address.
            cutting = [e for e in known if e not in fitting and e.state != "out"]
            if len(fitting) >= wanted and not cutting:
                for warning in unmet_settings(config, fitting):
                    warn(warning)
                return engines
            is_late = time.monotonic() > deadline
            if cutting:
                reason = str(why_too_short(config, cutting[0]))
                # A deployment replaces its engines one by one after a change of the config.
                if is_late or not prepared:
                    raise VigorError(reason)
                warn(f"waiting for new engines: {reason}")
            elif is_late:
                found = "; ".join(map(_condition, engines)) or "it was given none"
                raise VigorError(
                    f"the allocator has no working engine after {patience:g} s: {found} "
                    "(run.wait_s sets the wait)"
                )
            time.sleep(0.2)


class Watch:
    """Says why a run stands still: the allocator retries quietly until the deadline.

    Where waiting cannot help, it cancels the batch, so that the run saves and stops.
    """

    def __init__(self, urls: Sequence[str], warn: Callable[[str], None]) -> None:
        self.batch_id: str | None = None
        """The batch that is being waited for."""
        self._warn = warn
        self._done = threading.Event()
        threading.Thread(target=self._watch, args=(urls,), daemon=True).start()

    def close(self) -> None:
        self._done.set()

    def _watch(self, urls: Sequence[str]) -> None:
        earlier, was_stranded = None, False
        # The run's own client reports an allocator that does not answer.
        with Client(urls, patience_s=0) as client:
            while not self._done.wait(_WATCH_EVERY_S):
                with contextlib.suppress(AllocatorError):
                    policy = client.policy()
                    for engine in policy.engines:
                        if engine.state == "out":
                            self._warn(_condition(engine))
                    now = client.progress(self.batch_id) if self.batch_id else None
                    is_stranded = False
                    if now and now == earlier and now.waiting_for:
                        self._warn(f"no rollout is finishing: {now.waiting_for}")
                        is_stranded = _is_stranded(now, policy)
                        # Twice in a row, since the next push may have been just about to begin.
                        if is_stranded and was_stranded:
                            self._warn(_LOST_WEIGHTS.format(version=policy.version))
                            client.cancel(now.id)
                    earlier, was_stranded = now, is_stranded


def _is_stranded(batch: BatchProgress, policy: Policy) -> bool:
    """Whether only the run's next push could serve the batch, which that push waits for."""
    if batch.run is None or batch.run != policy.run or policy.pending:
        return False
    # An engine that does not answer has no `workers`, and may still have the weights.
    have_lost = [engine.workers and engine.version is None for engine in policy.engines]
    return bool(have_lost) and all(have_lost) and not (policy.path or policy.adapter)


def _condition(engine: Engine) -> str:
    reason = f": {engine.reason}" if engine.reason else ""
    return f"the engine {engine.url} is {engine.state}{reason}"
