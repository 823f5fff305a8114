"""The loop: select, generate and accumulate, update, replay, push, log, checkpoint.

A request to stop interrupts any wait for the services, but never a call to the learner, since the
ranks must stay in step. After a stop or an error, the last finished step is saved if it can be.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from vigor_client import BatchRestarted, Client
from vigor_proto import Group, Summary, VigorError
from vigor_trainer.config import Config
from vigor_trainer.connection import Watch
from vigor_trainer.display import Display
from vigor_trainer.loop.batch_builder import BatchBuilder
from vigor_trainer.loop.batches import SubmittedBatches, check_errors, check_versions
from vigor_trainer.loop.checkpointer import Checkpointer
from vigor_trainer.loop.evaluations import Evaluations
from vigor_trainer.loop.length import RunLength, RunPosition
from vigor_trainer.loop.metrics import Line, Stopwatch, batch_metrics
from vigor_trainer.loop.pushes import Pushes
from vigor_trainer.loop.recorder import Recorder
from vigor_trainer.loop.results import StepResults
from vigor_trainer.loop.shared_learner import SharedLearner
from vigor_trainer.loop.stopping import Stopped, StopRequest
from vigor_trainer.rewards import gold_of


@dataclass
class Training:
    config: Config
    length: RunLength
    position: RunPosition
    client: Client
    builder: BatchBuilder
    batches: SubmittedBatches
    learner: SharedLearner
    pushes: Pushes
    evaluations: Evaluations
    checkpointer: Checkpointer
    recorder: Recorder
    display: Display
    watch: Watch
    stop: StopRequest
    _all_failures: list[Group] | None = field(default_factory=list)
    """This launch's groups, or None once one has been served."""

    def run(self) -> None:
        try:
            self._begin()
            while self._progress < 1:
                self._take_step()
            self.batches.close()
            self._wait_for_version(self.position.step)
            self._evaluate_between_steps()
        except (Stopped, Exception) as error:
            self._save_after(error)
            raise
        finally:
            self.recorder.adviser.remind()

    @property
    def _progress(self) -> float:
        return self.length.progress(self.position)

    def _begin(self) -> None:
        step = self.position.step
        self.display.doing("giving the engines the weights")
        with self.stop.interruptible():  # No step is unsaved yet, and this push waits for engines.
            self._start_push(step)
            self.pushes.wait_for(step)
        lines = {line["step"]: line for line in self.recorder.folder.metrics.read()}
        self.evaluations.restore(lines.values())
        if self._is_evaluation_due():
            # The first scores, or those that the last launch was stopped short of. They are waited
            # for, so that a second stop cannot lose them.
            self._start_evaluation()
            self.recorder.await_scores(lines.get(step, {"step": step}))
            self._evaluate_between_steps()
        self.display.start_clock(self._progress)

    def _take_step(self) -> None:
        clock = Stopwatch()
        line, results = self._learn(self.position.step + 1, clock)
        is_evaluated = self._is_evaluation_due()
        try:
            self._push(clock)
            line["step_s"] = clock.elapsed() - clock.seconds.get("eval", 0)
            if is_evaluated:
                self._start_evaluation()
            if saving := self._progress == 1 or self.checkpointer.is_due():
                if self._progress < 1:  # The engines need not wait for the checkpoint.
                    self._submit_batches(self.position.step + 1)
                self.display.doing("saving a checkpoint")
                with clock("checkpoint"):
                    self.checkpointer.stage()
        finally:
            # Log the step before its checkpoint is committed, or a resume could miss a line.
            line |= {"step_s": line.get("step_s", clock.elapsed()), "time": dict(clock.seconds)}
            line["tokens_per_s"] = line["tokens"] / line["step_s"]
            with self.checkpointer.failure_prevents_saving():
                self.recorder.record(line, results, self._progress, is_evaluated)
        if saving:
            self.checkpointer.commit()

    def _learn(self, step: int, clock: Stopwatch) -> tuple[Line, StepResults]:
        """Generates and updates. Once it returns, the step is finished."""
        with clock("generate"):
            self._submit_batches(step)
            results, summary = self._generate_and_accumulate(step, clock)
        self.display.warn(*summary.warnings)
        self._check_errors(results.groups)
        self.display.doing(f"step {step}: training")
        self.stop.check()
        with self.checkpointer.failure_prevents_saving(), clock("train"):
            stats = self.learner.finish(step, self._progress)
        if stats is None:  # The learner saw the request to stop before it changed any weight.
            raise Stopped
        with self.checkpointer.failure_prevents_saving():
            replayed = self._replay(step, clock)
            self.builder.observe(step, results.groups)
            line = batch_metrics(step, results, summary, self.config, self.builder.source_of)
            line |= asdict(stats) | replayed
            self.position = RunPosition(step, self.position.rollouts + line["generated_rollouts"])
            self.checkpointer.step_finished(self.position, self.builder.state())
        if skipped := stats.skipped_updates + line.get("replay_skipped_updates", 0):
            self.display.warn(
                f"step {step}: skipped {skipped} of its updates, whose gradient was not finite"
            )
        return line, results

    def _check_errors(self, groups: list[Group]) -> None:
        """Until a prompt is served, the steps count together: each may have only one prompt."""
        if any(group.outcome in ("kept", "dropped") for group in groups):
            self._all_failures = None
        elif self._all_failures is not None:
            self._all_failures = groups = self._all_failures + groups
        self.display.warn(*check_errors(groups, self.config.batch.max_error_share))

    def _replay(self, step: int, clock: Stopwatch) -> Line:
        """Replay precedes the push, so that a policy version has its checkpoint's weights.

        With `max_staleness` above 0, the next batch is generating meanwhile.
        """
        if not (self.config.replay and self.config.replay.updates):
            return {}
        self.display.doing(f"step {step}: training on past batches")
        with clock("replay"):
            stats = self.learner.replay(step, self._progress)
        return {f"replay_{name}": value for name, value in asdict(stats).items()}

    def _submit_batches(self, step: int) -> None:
        for ahead in filter(self.length.includes, self.builder.schedule.in_flight(step)):
            if ahead not in self.batches:
                with self.stop.interruptible():
                    self.batches.submit(self.builder.batch(ahead, self.pushes.run))
        if step == 1:
            with self.stop.interruptible():
                warnings = self.batches.warnings(step)
            self.display.warn(*warnings)

    def _generate_and_accumulate(self, step: int, clock: Stopwatch) -> tuple[StepResults, Summary]:
        while True:
            try:
                results = self._accumulate(step, clock)
                return results, self.batches.finish(step)
            except BatchRestarted:
                self.display.warn(f"the allocator lost step {step}'s batch, so it starts again")
                with self.checkpointer.reading_weights():
                    self.learner.discard()
                with self.stop.interruptible():
                    self.batches.submit_again(step)

    def _accumulate(self, step: int, clock: Stopwatch) -> StepResults:
        """Trains on each group while later ones still generate, unless they share the GPUs."""
        batch = self.batches.batch(step)
        prompts = {prompt.id: prompt for prompt in batch.prompts}
        results = StepResults(list(prompts))
        self.recorder.samples.begin(step, list(prompts))
        self.display.doing(f"step {step}: generating")
        self.watch.batch_id = batch.id
        arriving = self.batches.groups(step)
        while group := self._next_group(arriving):
            check_versions(group, batch.min_policy_version, step - 1)
            self._record_scores()
            results.add(group)
            gold = gold_of(prompts[group.prompt_id].task)
            self.recorder.add_group(group, gold, self.builder.source_of(group.prompt_id))
            self.display.doing(f"step {step}: {len(results)} of {len(prompts)} groups are in")
            temperature = prompts[group.prompt_id].temperature or batch.sampling.temperature
            with self.checkpointer.reading_weights(), clock("train"):
                self.learner.add(self.builder.for_training(step, group), temperature)
            del group  # Frees its tokens now, and not once the next group has been parsed.
        if self.config.engine.colocate:
            self._wait_for_evaluations(clock)
            # The learner left the GPUs at the last push, so it has only stored these groups.
            with self.stop.interruptible():
                self.client.sleep_engines()
        return results

    def _next_group(self, arriving: Iterator[Group]) -> Group | None:
        with self.stop.interruptible():
            return next(arriving, None)

    def _push(self, clock: Stopwatch) -> None:
        step = self.position.step
        needed = self.builder.schedule.oldest_version(step + 1)
        with clock("push"):
            if self.pushes.blocks_training:
                self._wait_for_evaluations(clock)
            self.display.doing(f"step {step}: pushing weights")
            self._start_push(step)
            self._wait_for_evaluations(clock, before=needed)
            self._wait_for_version(needed)
        self._record_scores()

    def _start_push(self, version: int) -> None:
        self.stop.check()
        with self.checkpointer.reading_weights():
            self.pushes.start(version)

    def _wait_for_version(self, version: int) -> None:
        with self.stop.interruptible():
            self.pushes.wait_for(version)

    def _is_evaluation_due(self) -> bool:
        return self.evaluations.is_due(self.position, is_last_step=self._progress == 1)

    def _start_evaluation(self) -> None:
        """It scores one version, so the next push waits for it. Batches and steps go on."""
        with self.stop.interruptible():
            self.pushes.hold_until(self.evaluations.start(self.position).scores)

    def _wait_for_evaluations(self, clock: Stopwatch, before: float = math.inf) -> None:
        for evaluation in self.evaluations.pending:
            if evaluation.step < before:
                self._wait_for_version(evaluation.step)  # If its push failed, no scores will come.
                self.display.doing(f"evaluating step {evaluation.step}")
                with clock("eval"), self.stop.interruptible():
                    evaluation.scores.result()

    def _evaluate_between_steps(self) -> None:
        """Waits for every evaluation, where there is no training to go on with."""
        self._wait_for_evaluations(clock := Stopwatch())
        self.recorder.add_time(clock.seconds)
        self._record_scores()

    def _record_scores(self) -> None:
        for step, scores in self.evaluations.take_finished():
            self.recorder.add_scores(step, scores)

    def _save_after(self, error: BaseException) -> None:
        self.display.doing("saving a checkpoint")
        if self.stop.is_set and not self.checkpointer.can_save and isinstance(error, VigorError):
            self.display.warn(str(error))  # Nothing else reports an error during a stop.
        try:
            self.checkpointer.save_if_possible()
        except VigorError as failure:
            self.display.warn(f"step {self.position.step} could not be saved: {failure}")
        with contextlib.suppress(VigorError):
            self._record_scores()
        self.recorder.stop()
