"""Where metrics go beside `metrics.jsonl`: TensorBoard, Weights & Biases and Prometheus."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client as prometheus

from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.loop.metrics import Line
from vigor_trainer.loop.side_work import Warn, only_warning
from vigor_trainer.loop.wandb_sink import wandb_sink
from vigor_trainer.store.folder import RunRecord
from vigor_trainer.store.step_log import numbers_in

Sink = Callable[[Line], None]

_GAUGES = {
    "step": ("step", "The last step that was completed."),
    "reward": ("reward", "The last step's mean reward over each prompt's first round."),
    "eval_reward": ("eval_reward", "The latest held-out reward."),
    "loss": ("loss", "The last step's loss."),
    "logprob_gap": ("logprob_gap", "The mean gap between engine and trainer logprobs."),
    "groups": ("groups", "The groups that the last step kept."),
    "mixed_groups": ("mixed_groups", "Those of them whose rewards differed."),
    "step_s": ("step_seconds", "The last step's wall time."),
}


@contextlib.contextmanager
def open_sinks(config: Config, record: RunRecord, step: int, warn: Warn) -> Iterator[list[Sink]]:
    """`step` is the last one that a checkpoint holds."""
    chosen, sinks = config.logging, {}
    if chosen.metrics_port:
        sinks["Prometheus"] = _prometheus(chosen.metrics_host, chosen.metrics_port, step)
    if chosen.tensorboard:
        sinks["TensorBoard"] = _tensorboard(config, step)
    if chosen.wandb_project:
        sinks["W&B"] = wandb_sink(config, record, warn)
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(_guarded(name, sink, warn)) for name, sink in sinks.items()]


@contextlib.contextmanager
def _guarded(
    name: str, sink: contextlib.AbstractContextManager[Sink], warn: Warn
) -> Iterator[Sink]:
    """A sink that cannot be opened refuses the launch. After that, its errors are warnings."""
    send, consequence = sink.__enter__(), f"{name} is missing metrics"

    def log(line: Line) -> None:
        with only_warning(consequence, warn):
            send(line)

    try:
        yield log
    finally:
        with only_warning(consequence, warn):
            sink.__exit__(*sys.exc_info())


@contextlib.contextmanager
def _prometheus(host: str, port: int, step: int) -> Iterator[Sink]:
    registry = prometheus.CollectorRegistry()
    common: dict[str, Any] = {"namespace": "vigor_trainer", "registry": registry}
    gauges = {key: prometheus.Gauge(*described, **common) for key, described in _GAUGES.items()}
    rollouts = prometheus.Counter("rollouts", "Rollouts generated since this launch.", **common)
    last_step = prometheus.Gauge(
        "last_step_timestamp_seconds", "When the last step ended, or the trainer began.", **common
    )
    # Until the first step, so that an alert does not take "not yet" for 0.
    for gauge in gauges.values():
        gauge.set(float("nan"))
    gauges["step"].set(step)
    last_step.set_to_current_time()

    def log(line: Line) -> None:
        for key in gauges.keys() & numbers_in(line).keys():
            gauges[key].set(line[key])
        rollouts.inc(line.get("generated_rollouts", 0))
        last_step.set_to_current_time()

    try:
        server, _ = prometheus.start_http_server(port, host, registry)
    except OSError as error:
        raise VigorError(
            f"logging.metrics_port: cannot listen on {host}:{port}: {error.strerror}"
        ) from None
    with contextlib.closing(server.socket):
        try:
            yield log
        finally:
            server.shutdown()


@contextlib.contextmanager
def _tensorboard(config: Config, step: int) -> Iterator[Sink]:
    from torch.utils.tensorboard import SummaryWriter

    # Hides the events of steps that an earlier launch logged and that will be taken again.
    first_new = step + 1 if step else 0
    with SummaryWriter(str(config.run.dir / "tensorboard"), purge_step=first_new) as writer:

        def log(line: Line) -> None:
            for name, value in numbers_in(line).items():
                writer.add_scalar(name, value, line["step"])
            writer.flush()

        yield log
