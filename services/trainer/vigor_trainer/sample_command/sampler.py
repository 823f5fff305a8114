"""The main loop of `vigor sample`: keep the allocator supplied with rows, and save each result."""

import contextlib
import secrets
import sqlite3
import time
from collections.abc import Generator, Iterable, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path

from vigor_client import AllocatorError, Client
from vigor_proto import Batch, Group, PolicyUpdate, Summary, VigorError
from vigor_proto.limits import MAX_ROLLOUTS_PER_BATCH
from vigor_trainer.config import Config
from vigor_trainer.connection import Watch, patient_client, wait_for_engines
from vigor_trainer.data import until_end_of_turn
from vigor_trainer.data.loading import LoadedRow
from vigor_trainer.display import Display
from vigor_trainer.inputs import Inputs
from vigor_trainer.rewards import check_rows, prompt_of
from vigor_trainer.sample_command.basis import ServedWeights, file_stamps
from vigor_trainer.sample_command.open_batches import BatchEvent, OpenBatch, OpenBatches
from vigor_trainer.sample_command.results import ResultMaker, RowFailure, RowResult
from vigor_trainer.sample_command.store import SampleStore

# For each engine, which runs 512 rollouts at once by default. The rows that are open at a time
# have this many first-round rollouts, since an open row may be waiting for only one of its own.
_OPEN_ROLLOUTS = 4096
_FEWEST_OPEN_ROWS, _MOST_OPEN_ROWS = 8, 1024
_FULL_BATCHES, _MOST_BATCHES, _MOST_ROWS_IN_A_BATCH = 8, 64, 1024
# The allocator serves the oldest batch first, so a live run waits for whatever is open before it.
_OPEN_ROLLOUTS_BESIDE_A_RUN = 64
_PROGRESS_EVERY_S = 1.0


def sample(config: Config, urls: Sequence[str], output: Path) -> None:
    """Goes on with the sample that `SampleStore.begin` has recorded for `output`."""
    with (
        Display() as display,
        SampleStore.opened(output) as store,
        patient_client(config, urls, display.warn) as client,
    ):
        display.doing("loading the tokenizer")
        inputs = Inputs(config)
        display.doing("waiting for the engines")
        wait_for_engines(config, urls, display.warn)
        _settle_weights(config, client, store, display)
        _cancel(urls, store.state.open_batches)
        batches = OpenBatches(client)
        try:
            with contextlib.closing(Watch(urls, display.warn)) as watch:
                Sampler(config, inputs, client, batches, store, display).run(watch)
        finally:
            _cancel(urls, batches)


class Sampler:
    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        client: Client,
        batches: OpenBatches,
        store: SampleStore,
        display: Display,
    ) -> None:
        self._config, self._client, self._batches = config, client, batches
        self._store, self._display = store, display
        self._goal = store.state.basis.goal
        self._loader = inputs.train_loader()
        self._sampling = until_end_of_turn(config.sampling, [self._loader])
        self._result_maker = ResultMaker(config, self._goal, inputs.tokenizer)
        self._unsent = self._rows_to_do()
        self._position = 0
        """Of the last row that was read."""
        self._has_read_all = False
        self._open_rows = self._batch_rows = 1

    def run(self, watch: Watch) -> None:
        with contextlib.closing(self._unsent):
            self._send_rows()
            self._began = time.monotonic(), self._store.state.counts.rows
            while self._batches:
                watch.batch_id = next(iter(self._batches))
                self._save(self._batches.take(_PROGRESS_EVERY_S))
                self._send_rows()
                self._show_progress()
        self._store.save([], first_open=self._position + 1)

    def _rows_to_do(self) -> Generator[LoadedRow]:
        with contextlib.closing(_KeysOnDisk()) as seen:
            for number, row in enumerate(self._loader.rows(seen)):
                self._position = row.position
                if number == 0:
                    self._display.warn(*self._loader.warnings())
                if not self._store.is_done(row.position):
                    check_rows(self._config, [row.example])
                    yield row
                elif row.position % 256 == 0:
                    share = row.position / self._store.state.basis.rows
                    self._display.progress("passing over the rows that are done", share)
        self._display.warn(*self._loader.warnings())
        self._position, self._has_read_all = self._store.state.basis.rows, True

    def _send_rows(self) -> None:
        while self._has_room():
            self._size_batches()
            if not self._has_room():
                return
            rows = list(islice(self._unsent, self._batch_rows))
            if file_stamps(self._config) != self._store.state.file_stamps:
                raise VigorError(
                    "a file of data.train has been written to while it was being sampled; if its "
                    "rows are the same as before, run the command again to go on"
                )
            if rows:
                self._send(rows)

    def _has_room(self) -> bool:
        is_full = self._batches.rows + self._batch_rows > self._open_rows
        return not (self._has_read_all or is_full or len(self._batches) >= _MOST_BATCHES)

    def _size_batches(self) -> None:
        """Before each batch, since engines may join, and a run may begin or end."""
        policy, most = self._client.policy(), self._goal.rollouts
        if policy.run_status == "live" and self._config.allocator.url:
            self._open_rows = self._batch_rows = max(1, _OPEN_ROLLOUTS_BESIDE_A_RUN // most)
            return
        each = _OPEN_ROLLOUTS // self._goal.fewest_rollouts()
        engines = max(1, len(policy.engines))
        self._open_rows = engines * min(max(each, _FEWEST_OPEN_ROWS), _MOST_OPEN_ROWS)
        self._batch_rows = min(
            self._open_rows // _FULL_BATCHES, _MOST_ROWS_IN_A_BATCH, MAX_ROLLOUTS_PER_BATCH // most
        )

    def _send(self, rows: list[LoadedRow]) -> None:
        config, by_id = self._config, {_prompt_id(row): row for row in rows}
        batch = Batch(
            id=f"sample-{secrets.token_hex(8)}",
            prompts=[prompt_of(config, row.example, id=name) for name, row in by_id.items()],
            seed=config.run.seed,
            strategy=self._goal.strategy().as_method(),
            pin_policy=False,
            sampling=self._sampling,
            episode=config.episode_limits,
            success_threshold=config.batch.success_threshold,
            truncated_reward=config.batch.truncated_reward,
            deadline_s=config.batch.deadline_s,
        )
        self._store.state.open_batches = [*self._batches, str(batch.id)]
        self._store.commit()
        self._batches.start(OpenBatch(batch, by_id))

    def _save(self, events: list[BatchEvent]) -> None:
        results = [self._result(e.of, e.what) for e in events if isinstance(e.what, Group)]
        if results:
            self._store.save(results, self._batches.first_position(default=self._position + 1))
        for batch, what in events:
            if not isinstance(what, Group):
                self._end(batch, what)

    def _result(self, batch: OpenBatch, group: Group) -> RowResult | RowFailure:
        result = self._result_maker.of(batch.rows.pop(group.prompt_id), group)
        # Rows that failed at the last launch are tried together, so most of them may fail again.
        if isinstance(result, RowFailure) and not self._store.has_failed(result.position):
            batch.failures.append(result.cause)
        return result

    def _end(self, batch: OpenBatch, outcome: Summary | Exception) -> None:
        del self._batches[str(batch.batch.id)]
        if isinstance(outcome, Exception):
            if not self._batches.may_be_sent_again(batch, outcome):
                raise outcome
            if batch.rows:
                self._send(list(batch.rows.values()))
            return
        self._store.state.counts.discarded += outcome.discarded_rollouts
        self._store.state.open_batches = list(self._batches)
        self._store.commit()
        self._display.warn(*outcome.warnings)
        failed, sent = len(batch.failures), len(batch.batch.prompts)
        is_last = self._has_read_all and not self._batches
        if failed > max(1, self._config.batch.max_error_share * sent) and not is_last:
            raise VigorError(
                f"{failed} of a batch's {sent} rows could not be scored, such as "
                f"{batch.failures[0]}\nMend that, or set batch.max_error_share to 1 to pass over "
                "such rows; then run the command again"
            )

    def _show_progress(self) -> None:
        counts, total = self._store.state.counts, self._store.state.basis.rows
        done = self._position - self._batches.rows
        kept = f", {counts.written:,} kept" if self._goal.keep else ""
        text = f"{done:,}/{total:,} rows{kept}, {counts.rollouts:,} rollouts"
        began_at, rows_before = self._began
        if counts.rows > rows_before:
            left_s = (time.monotonic() - began_at) * (total - done) / (counts.rows - rows_before)
            text += f", {timedelta(seconds=round(left_s))} left"
        # A share of 0 would keep the line out of a log.
        self._display.progress(text, max(done / total, 1e-9))


class _KeysOnDisk:
    """A set in a temporary file, so that memory does not grow with the rows."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE keys (key BLOB PRIMARY KEY) WITHOUT ROWID")

    def __contains__(self, key: bytes) -> bool:
        return bool(self._database.execute("SELECT 1 FROM keys WHERE key = ?", [key]).fetchone())

    def add(self, key: bytes) -> None:
        self._database.execute("INSERT OR IGNORE INTO keys VALUES (?)", [key])

    def close(self) -> None:
        self._database.close()


def _prompt_id(row: LoadedRow) -> str:
    """The id fixes the seeds. A row that was sampled before must get new rollouts."""
    earlier = row.original.results_key()
    return f"{row.example.id}@{earlier}" if earlier else row.example.id


def _settle_weights(config: Config, client: Client, store: SampleStore, display: Display) -> None:
    """Engines that are given by URL get no weights, so a run that shares them keeps its own."""
    if config.starts_engines:
        if adapter := config.model.adapter:
            run = f"sample-{secrets.token_hex(6)}"
            client.set_policy(PolicyUpdate(version=0, run=run, adapter=str(adapter)))
        return
    served = ServedWeights.of(client.policy())
    if store.state.served and store.state.counts.rows:
        store.state.served.require_same(served, store.output)
    store.state.served = served
    display.say(f"the engines hold {served}")
    if served.version is None:
        display.warn("that run is live, so its weights change, and rows are sent a few at a time")


def _cancel(urls: Sequence[str], batch_ids: Iterable[str]) -> None:
    """Frees engines that outlast this command. If that fails, each batch has its deadline."""
    with Client(urls, patience_s=0) as client:
        for batch_id in batch_ids:
            try:
                client.cancel(batch_id)
            except AllocatorError as error:
                if error.status is None:
                    return
