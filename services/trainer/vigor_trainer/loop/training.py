"""The loop: select, generate and accumulate, update, push, evaluate, log, checkpoint."""

from dataclasses import asdict, dataclass

from vigor_client import BatchRestarted, Client
from vigor_proto import Group, Summary
from vigor_trainer.config import Config
from vigor_trainer.connection import Watch
from vigor_trainer.display import Display
from vigor_trainer.evaluation import Evaluator
from vigor_trainer.loop.batches import OpenBatches, check_errors, check_versions
from vigor_trainer.loop.feed import Feed
from vigor_trainer.loop.leading import SharedLearner
from vigor_trainer.loop.length import Length, Position
from vigor_trainer.loop.metrics import Line, Stopwatch, batch_metrics
from vigor_trainer.loop.pushes import Pushes
from vigor_trainer.loop.recorder import Recorder
from vigor_trainer.store.checkpoints import Checkpoints


@dataclass
class Training:
    config: Config
    length: Length
    position: Position
    client: Client
    feed: Feed
    batches: OpenBatches
    learner: SharedLearner
    pushes: Pushes
    evaluator: Evaluator
    checkpoints: Checkpoints
    recorder: Recorder
    display: Display
    watch: Watch

    def run(self) -> None:
        self._begin()
        while self.length.progress(self.position) < 1:
            before, clock = self.position, Stopwatch()
            groups, line = self._take_step(before.step + 1, clock)
            progress = self.length.progress(self.position)
            if progress == 1 or self._evaluation_is_due(before):
                line |= self._evaluate(clock)
            saving = progress == 1 or self.position.step % self.config.checkpoint.every == 0
            if saving:
                self._stage_checkpoint(clock)
            # In this order, a kill at any point leaves every step of a checkpoint in the log.
            self.recorder.record(line | {"time": dict(clock.seconds)}, groups, progress)
            if saving:
                self.checkpoints.commit(self.position.step, self.config.checkpoint.keep)

    def _begin(self) -> None:
        step, clock = self.position.step, Stopwatch()
        self.display.doing("giving the engines the weights")
        self.pushes.start(step)
        self.pushes.wait_for(step)
        if step == 0 and (scores := self._evaluate(clock)):
            self.recorder.record({"step": 0, **scores, "time": dict(clock.seconds)}, [], 0.0)
        self.display.start_clock(self.length.progress(self.position))

    def _take_step(self, step: int, clock: Stopwatch) -> tuple[list[Group], Line]:
        lag = self.config.trainer.max_staleness
        with clock("generate"):
            for ahead in filter(self.length.includes, range(step, step + lag + 1)):
                if ahead not in self.batches:
                    self.batches.submit(self.feed.batch(ahead, self.pushes.run))
            if step == 1:
                self.display.warn(*self.batches.warnings(step))
            groups, summary = self._generate_and_accumulate(step, clock)
        self.display.warn(*check_errors(groups, self.config.batch.max_error_share))
        self.display.doing(f"step {step}: training")
        with clock("train"):
            stats = self.learner.finish(step, self.length.progress(self.position))
        self.feed.observe(step, groups)
        self.display.doing(f"step {step}: pushing weights")
        with clock("push"):
            self.pushes.start(step)
            self.pushes.wait_for(step - lag)
        line = batch_metrics(step, groups, summary, self.config)
        self.position = Position(step, self.position.rollouts + line["generated_rollouts"])
        return groups, line | asdict(stats) | {"step_s": clock.elapsed()}

    def _generate_and_accumulate(self, step: int, clock: Stopwatch) -> tuple[list[Group], Summary]:
        while True:
            try:
                groups = self._accumulate(step, clock)
                return groups, self.batches.finish(step)
            except BatchRestarted:
                self.display.warn(f"the allocator lost step {step}'s batch, so it starts again")
                self.learner.discard()
                self.batches.submit_again(step)

    def _accumulate(self, step: int, clock: Stopwatch) -> list[Group]:
        """Trains on each group while later ones still generate. Returns them in request order."""
        batch = self.batches.batch(step)
        prompts = {prompt.id: prompt for prompt in batch.prompts}
        self.display.doing(f"step {step}: generating")
        self.watch.batch_id = batch.id
        arriving = self.batches.groups(step)
        if self.config.engine.colocate:
            arriving = iter(list(arriving))
            self.client.sleep_engines()
        taken: dict[str, Group] = {}
        for group in arriving:
            check_versions(group, batch.min_policy_version, step - 1)
            taken[group.prompt_id] = group
            self.display.doing(f"step {step}: {len(taken)} of {len(prompts)} groups are in")
            temperature = prompts[group.prompt_id].temperature or batch.sampling.temperature
            with clock("train"):
                self.learner.add(self.feed.for_training(step, group), temperature)
        return [taken[prompt_id] for prompt_id in prompts]

    def _evaluation_is_due(self, before: Position) -> bool:
        steps, rollouts = self.config.eval.every, self.config.eval.every_rollouts
        if steps and self.position.step % steps == 0:
            return True
        return bool(rollouts and self.position.rollouts // rollouts > before.rollouts // rollouts)

    def _evaluate(self, clock: Stopwatch) -> Line:
        if not self.config.data.eval_sets:
            return {}
        self.display.doing("evaluating")
        with clock("eval"):
            self.pushes.wait_for(self.position.step)
            return self.evaluator.metrics(self.evaluator.generate(self.position.step, self.watch))

    def _stage_checkpoint(self, clock: Stopwatch) -> None:
        self.display.doing("saving a checkpoint")
        state = {"position": asdict(self.position), "feed": self.feed.state()}
        with clock("checkpoint"):
            self.checkpoints.stage(self.position.step, state, self.learner.save)
