"""Puts a run together, new or from its checkpoint, runs it, and saves the model."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from vigor_client import Client
from vigor_trainer.config import Config
from vigor_trainer.connection import Watch, wait_for_engines
from vigor_trainer.display import Display
from vigor_trainer.evaluation import Evaluator
from vigor_trainer.inputs import Inputs, check_inputs
from vigor_trainer.learner.ranks import Ranks
from vigor_trainer.loop.batches import OpenBatches
from vigor_trainer.loop.feed import Feed
from vigor_trainer.loop.leading import SharedLearner, lead_or_follow
from vigor_trainer.loop.length import Length, Position
from vigor_trainer.loop.pushes import Pushes
from vigor_trainer.loop.recorder import Recorder
from vigor_trainer.loop.sinks import open_sinks
from vigor_trainer.loop.training import Training
from vigor_trainer.store import files
from vigor_trainer.store.folder import RunFolder


def train(config: Config, urls: Sequence[str]) -> None:
    """Call it on every rank. Rank 0 must have claimed the run folder."""
    lead_or_follow(config, lambda ranks: _lead(config, urls, ranks))


def _lead(config: Config, urls: Sequence[str], ranks: Ranks) -> None:
    folder = RunFolder(config.run.dir)
    if folder.is_finished(config):
        print(folder.finished_note())
        return
    with Display() as display, ExitStack() as stack:
        display.doing("reading the data")
        check_inputs(config)
        inputs = Inputs(config)
        dataset, eval_sets = inputs.train_set(), inputs.eval_sets()
        display.warn(*inputs.warnings)
        feed = Feed(config, dataset)
        record, changes = folder.begin(config, dataset.fingerprint)
        display.warn(*(f"the config has changed: {c}" for c in changes))
        position = _restore_position(folder, feed, display)
        length = Length.of(config, len(dataset.examples))
        sinks = stack.enter_context(open_sinks(config, record, position.step))
        client = stack.enter_context(Client(urls))

        display.doing(f"loading {config.model.name}")
        learner = load_learner(config, ranks, urls)
        if position.step:
            learner.load(folder.checkpoints.folder(position.step))
        display.doing("waiting for the engines")
        wait_for_engines(config, urls)

        tokenizer = inputs.tokenizer
        training = Training(
            config=config,
            length=length,
            position=position,
            client=client,
            feed=feed,
            batches=stack.enter_context(closing(OpenBatches(client))),
            learner=learner,
            pushes=stack.enter_context(closing(Pushes(config, client, learner, tokenizer))),
            evaluator=Evaluator(config, client, eval_sets, display.warn),
            checkpoints=folder.checkpoints,
            recorder=Recorder(
                folder, display, sinks, tokenizer, config.logging.samples, length.steps
            ),
            display=display,
            watch=stack.enter_context(closing(Watch(urls, display.warn))),
        )
        training.run()
        training.batches.close()
        training.pushes.wait_for(training.position.step)

        display.doing("saving the model")
        _save_model(folder, learner, tokenizer)
        folder.save(record.model_copy(update={"finished_step": training.position.step}))
        display.say(f"done: the model is in {folder.model}, and the report is {folder.report}")


def _restore_position(folder: RunFolder, feed: Feed, display: Display) -> Position:
    if not (steps := folder.checkpoints.steps()):
        display.say(f"starting a new run in {folder.path}")
        return Position()
    state = folder.checkpoints.state(steps[-1])
    feed.restore(state["feed"])
    display.say(f"resuming {folder.path} after step {steps[-1]}")
    return Position(**state["position"])


def load_learner(config: Config, ranks: Ranks, urls: Sequence[str]) -> SharedLearner:
    if config.engine.colocate:
        # An engine measures the free memory as it starts, and then holds its share until it sleeps.
        wait_for_engines(config, urls)
        with Client(urls) as client:
            client.sleep_engines()
    return SharedLearner(config, ranks)


def _save_model(folder: RunFolder, learner: SharedLearner, tokenizer: Any) -> None:
    draft = files.draft_of(folder.model)
    shutil.rmtree(draft, ignore_errors=True)
    with files.writing(draft):
        draft.mkdir()
        learner.export(draft)
        tokenizer.save_pretrained(draft)
    files.flush_tree(draft)
    files.promote(folder.model)
