"""Builds a run, new or from its checkpoint, trains it, and saves the model."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from vigor_client import Client
from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.connection import Watch, patient_client, wait_for_allocator, wait_for_engines
from vigor_trainer.display import Display
from vigor_trainer.inputs import Inputs, check_inputs
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.lease import begin_run
from vigor_trainer.loop.advice import Adviser
from vigor_trainer.loop.batch_builder import BatchBuilder
from vigor_trainer.loop.batches import SubmittedBatches
from vigor_trainer.loop.checkpointer import Checkpointer
from vigor_trainer.loop.evaluations import Evaluations
from vigor_trainer.loop.length import RunLength, RunPosition
from vigor_trainer.loop.pushes import Pushes
from vigor_trainer.loop.recorder import Recorder
from vigor_trainer.loop.shared_learner import SharedLearner, lead_or_follow
from vigor_trainer.loop.sinks import open_sinks
from vigor_trainer.loop.stop_relay import polling_for_stop, relay_stop
from vigor_trainer.loop.stopping import Stopped, StopRequest
from vigor_trainer.loop.training import Training
from vigor_trainer.model_checks import check_engines
from vigor_trainer.report.live import LiveReport
from vigor_trainer.sample_log.keeper import SampleKeeper
from vigor_trainer.store import files
from vigor_trainer.store.folder import RunFolder, RunRecord

_STOPPING = "stopping: saving the last finished step; a second Ctrl-C stops at once"


def train(config: Config, urls: Sequence[str]) -> int:
    """Call it on every rank. Rank 0 must have claimed the run folder. Returns the exit status."""
    stop = StopRequest()
    stop.on_request = lambda: relay_stop(stop)
    failures: list[BaseException] = []

    def lead(ranks: Ranks) -> int:
        with polling_for_stop(stop, ranks.size):
            return _lead(config, urls, ranks, stop, failures)

    with stop.listening():
        try:
            status = lead_or_follow(config, lead)
            if failures:
                raise failures[0]
            return status
        except (Stopped, VigorError):
            # The signal may have ended the services too. The errors from that are not reported.
            if stop.is_set:
                return stop.status
            raise


def _lead(
    config: Config,
    urls: Sequence[str],
    ranks: Ranks,
    stop: StopRequest,
    failures: list[BaseException],
) -> int:
    folder = RunFolder(config.run.dir)
    if folder.is_finished(config):
        print(folder.finished_note())
        return 0
    with Display() as display, ExitStack() as stack:
        training = None
        try:
            with stop.interruptible():
                training, record, tokenizer = _assemble(config, urls, ranks, stop, display, stack)
            stop.on_request = lambda: display.say(_STOPPING)
            training.run()
        except (Stopped, Exception) as error:
            if stop.is_set or (training and folder.checkpoints.steps()):
                display.say(f"stopped: {_resume_hint(folder)}")
            if ranks.size == 1 or not (training and training.checkpointer.can_save):
                raise
            # The other ranks are idle, so let them exit cleanly. `train` raises the error after.
            failures.append(error)
            return stop.status if stop.is_set else 1
        stop.on_request = lambda: None
        display.doing("saving the model")
        _save_model(config, folder, training.learner, tokenizer)
        folder.save(record.model_copy(update={"finished_step": training.position.step}))
        adapter = f", its adapter in {folder.adapter}" if config.trainer.lora else ""
        display.say(
            f"done: the model is in {folder.model}{adapter}, and the report is {folder.report}"
        )
        return 0


def _assemble(
    config: Config,
    urls: Sequence[str],
    ranks: Ranks,
    stop: StopRequest,
    display: Display,
    stack: ExitStack,
) -> tuple[Training, RunRecord, Any]:
    """The run, its record and its tokenizer. `stack` takes what must be closed."""
    folder = RunFolder(config.run.dir)
    display.doing("reading the data")
    check_inputs(config, read_data=False)
    inputs = Inputs(config, display.progress)
    dataset, eval_sets = inputs.train_set(), inputs.eval_sets()
    display.warn(*inputs.warnings)
    builder = BatchBuilder(config, dataset)
    record, changes = folder.begin(config, dataset.fingerprint, inputs.may_read_differently)
    display.warn(*changes)
    position = _restore_position(folder, builder, display)
    length = RunLength.of(config, len(dataset.examples))
    report = stack.enter_context(LiveReport(folder, position.step, length.steps, display.warn))
    sinks = stack.enter_context(open_sinks(config, record, position.step, display.warn))
    client = stack.enter_context(patient_client(config, urls, display.warn))
    display.doing("waiting for the allocator")
    wait_for_allocator(config, urls)
    run = begin_run(client, folder)

    display.doing(f"loading {config.model.name}")
    learner = load_learner(config, ranks, urls)
    learner.local.should_stop = lambda: stop.is_set
    display.warn(*learner.warnings)
    if position.step:
        learner.load(folder.checkpoints.folder(position.step))
    display.doing("waiting for the engines")
    check_engines(config, wait_for_engines(config, urls, display.warn))

    tokenizer = inputs.tokenizer
    adviser = Adviser(record.config, folder.metrics.read(), display)
    samples = SampleKeeper(folder, tokenizer, config.logging.samples)
    training = Training(
        config=config,
        length=length,
        position=position,
        client=client,
        builder=builder,
        batches=stack.enter_context(closing(SubmittedBatches(client))),
        learner=learner,
        pushes=stack.enter_context(closing(Pushes(config, client, learner, tokenizer, run))),
        evaluations=stack.enter_context(
            closing(Evaluations(config, eval_sets, client, urls, display.warn))
        ),
        checkpointer=Checkpointer(config.checkpoint, folder.checkpoints, learner, ranks.size),
        recorder=Recorder(
            folder, display, sinks, samples, report, length.steps, adviser, record.settings
        ),
        display=display,
        watch=stack.enter_context(closing(Watch(urls, display.warn))),
        stop=stop,
    )
    return training, record, tokenizer


def _resume_hint(folder: RunFolder) -> str:
    if not (steps := folder.checkpoints.steps()):
        return "no step is saved yet; run the same command to start again"
    where = folder.checkpoints.folder(steps[-1])
    return f"step {steps[-1]} is saved in {where}; run the same command to resume"


def _restore_position(folder: RunFolder, builder: BatchBuilder, display: Display) -> RunPosition:
    if not (steps := folder.checkpoints.steps()):
        display.say(f"starting a new run in {folder.path}")
        return RunPosition()
    state = folder.checkpoints.state(steps[-1])
    builder.restore(state["feed"])
    display.say(f"resuming {folder.path} after step {steps[-1]}")
    return RunPosition(**state["position"])


def load_learner(config: Config, ranks: Ranks, urls: Sequence[str]) -> SharedLearner:
    if config.engine.colocate:
        # An engine measures the free memory as it starts, and then holds its share until it sleeps.
        wait_for_engines(config, urls)
        with Client(urls) as client:
            client.sleep_engines()
    return SharedLearner(config, ranks)


def _save_model(config: Config, folder: RunFolder, learner: SharedLearner, tokenizer: Any) -> None:
    if config.trainer.lora:
        with files.drafting(folder.adapter) as draft:
            learner.adapter().write(draft)
    with files.drafting(folder.model) as draft:
        learner.export(draft)
        tokenizer.save_pretrained(draft)
