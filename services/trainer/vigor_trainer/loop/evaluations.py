"""A run's evaluations. Each generates in the background, beside the next steps' batches."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from vigor_client import AllocatorError, Client
from vigor_proto import Batch, VigorError
from vigor_trainer.config import Config
from vigor_trainer.connection import Watch
from vigor_trainer.data import Dataset
from vigor_trainer.evaluation import Evaluator, versions_of
from vigor_trainer.loop.length import RunPosition
from vigor_trainer.loop.metrics import Line
from vigor_trainer.publish.threads import in_daemon_thread


@dataclass(frozen=True)
class PendingEvaluation:
    step: int
    """Also the policy version that it scores."""
    batches: list[Batch]
    scores: Future[Line]


class Evaluations:
    def __init__(
        self,
        config: Config,
        sets: Mapping[str, Dataset],
        client: Client,
        urls: Sequence[str],
        warn: Callable[[str], None],
    ) -> None:
        self.pending: deque[PendingEvaluation] = deque()
        """Those whose scores have not been recorded, oldest first."""
        self._config = config
        self._evaluator = Evaluator(config, client, sets, warn)
        self._client = client
        self._urls = urls
        self._warn = warn
        self._last = RunPosition()

    def restore(self, lines: Iterable[Line]) -> None:
        """Finds the last evaluation in the metrics. One that a stop cut short is due again."""
        rollouts = 0
        for line in lines:
            rollouts += line.get("generated_rollouts", 0)
            if "eval" in line:
                self._last = RunPosition(line["step"], rollouts)

    def is_due(self, position: RunPosition, is_last_step: bool) -> bool:
        if not self._config.data.eval_sets:
            return False
        config, last = self._config.eval, self._last
        if position.step == 0 or (is_last_step and position.step > last.step):
            return True
        steps, rollouts = config.every, config.every_rollouts
        return bool(steps and position.step // steps > last.step // steps) or bool(
            rollouts and position.rollouts // rollouts > last.rollouts // rollouts
        )

    def start(self, position: RunPosition) -> PendingEvaluation:
        """The caller must push no later version until its scores are in."""
        batches = self._evaluator.batches(position.step)
        # Now, so that it is served before the next step's batch, which then hides its stragglers.
        self._client.submit(batches[0])
        scores = in_daemon_thread(lambda: self._score(position.step, batches))
        self.pending.append(PendingEvaluation(position.step, batches, scores))
        self._last = position
        return self.pending[-1]

    def take_finished(self) -> Iterator[tuple[int, Line]]:
        """The step and scores of each that has ended, in order. A failed one raises its error."""
        while self.pending and self.pending[0].scores.done():
            scores = self.pending[0].scores.result()
            yield self.pending.popleft().step, scores

    def close(self) -> None:
        """Frees the engines, if the allocator still answers."""
        for batch in (batch for evaluation in self.pending for batch in evaluation.batches):
            with contextlib.suppress(AllocatorError), Client(self._urls, patience_s=0) as client:
                client.cancel(str(batch.id))

    def _score(self, step: int, batches: list[Batch]) -> Line:
        with contextlib.closing(Watch(self._urls, self._warn)) as watch:
            scored = self._evaluator.generate(batches, watch)
        if (versions := versions_of(scored)) != (step, step):
            raise VigorError(
                f"the evaluation of step {step} is from policy versions {versions[0]} to "
                f"{versions[1]}; does something else push weights to this allocator?"
            )
        return self._evaluator.metrics(scored)
