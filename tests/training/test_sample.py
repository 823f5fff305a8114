"""`vigor sample`, through a real allocator and verifier. The engine is simulated unless it says."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support.allocators import batch_of
from tests.support.commands import only_error, running, wait_until_gone
from tests.support.docs import examples
from tests.support.episodes import agents_service
from tests.support.processes import VIGOR, vigor_server, wait_until
from tests.support.simulated_engine import ANSWER, SimulatedEngine
from tests.support.training import ROW_PLUGIN, Experiment, steps
from vigor_cli import sampling
from vigor_cli.main import main
from vigor_client import BatchFailed, Client
from vigor_proto import Batch, Summary
from vigor_trainer.config import load_config
from vigor_trainer.sample_command import sampler
from vigor_trainer.sample_command.open_batches import OpenBatch, OpenBatches
from vigor_trainer.sample_command.store import SampleStore, claimed
from vigor_trainer.store import locking
from vigor_trainer.store.folder import RunFolder

KINDS = {"never": 0, "half": 0.5, "always": 1}


def pass_rate(token_ids):
    text = "".join(chr(token + 30) for token in token_ids)  # The byte tokenizer has "!" at 3.
    return next(rate for kind, rate in KINDS.items() if kind in text)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def rows_of(count):
    kinds = list(KINDS)
    return [{"question": f"{kinds[n % 3]} {n}", "answer": ANSWER, "N": n} for n in range(count)]


@pytest.fixture(scope="module")
def engine():
    with SimulatedEngine(pass_rate=pass_rate, median_tokens=4).in_thread() as engine:
        yield engine


@pytest.fixture(scope="module")
def allocator(engine, services):
    flags = ["--engine", engine.url, "--verifier", services["verifier"].url, "--no-lookahead"]
    with vigor_server("allocator", *flags) as server:
        yield server


@dataclass
class Sampling:
    """Runs the command in this process, which saves importing transformers each time."""

    url: str
    capsys: pytest.CaptureFixture

    def write(self, rows):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def arguments(self, *flags, output="out.jsonl"):
        given = ["sample", Path("train.toml").absolute(), f"--output={Path(output).absolute()}"]
        return list(map(str, [*given, f"--allocator.url={self.url}", *flags]))

    def run(self, *flags, output="out.jsonl"):
        status = main(self.arguments(*flags, output=output))
        self.out, self.err = self.capsys.readouterr()
        assert status == 0, self.err
        return lines(output)

    def refusal(self, *flags, output="out.jsonl"):
        status = main(self.arguments(*flags, output=output))
        self.out, self.err = self.capsys.readouterr()
        assert status == 1
        return self.err


@pytest.fixture
def sample(tmp_path, tiny_model, allocator, monkeypatch, capsys):
    def launch_here(config, arguments, logs, processes):
        with monkeypatch.context() as patch:
            patch.setattr(sampling, "launched_urls", lambda config: config.allocator.url)
            return main(arguments)

    monkeypatch.setattr(sampling, "launch", launch_here)
    monkeypatch.setattr(locking, "LOCK_PATIENCE_S", 0)
    monkeypatch.chdir(tmp_path)
    Path("train.toml").write_text(f'[model]\nname = "{tiny_model}"\n[data]\ntrain = "rows.jsonl"\n')
    sample = Sampling(allocator.url, capsys)
    sample.write(rows_of(12))
    return sample


@pytest.fixture
def small_batches(monkeypatch):
    """Two rows in a batch, and four at a time."""
    monkeypatch.setattr(sampler, "_MOST_OPEN_ROWS", 4)
    monkeypatch.setattr(sampler, "_FULL_BATCHES", 2)


def test_each_row_is_written_again_in_order_with_its_results(sample):
    written = sample.run("--rollouts=6")
    for row, given in zip(written, rows_of(12), strict=True):
        assert row.keys() - given.keys() == {"pass_rate", "rollouts", "correct_completions"}
        assert row.items() >= given.items()
        assert (row["rollouts"], row["pass_rate"]) == (6, len(row["correct_completions"]) / 6)
        assert all(text.endswith(f"\\boxed{{{ANSWER}}}") for text in row["correct_completions"])
    assert [row["pass_rate"] for row in written[::3] + written[2::3]] == [0] * 4 + [1] * 4
    assert "         0        4  ###" in sample.out
    assert "72 rollouts, 0% of them cut off" in sample.out
    assert (sample.err, Path("runs").exists()) == ("", False)


def test_stopping_early_takes_the_first_of_the_same_rollouts(sample, engine):
    whole = sample.run(output="whole.jsonl")
    before = engine.counts["generations"]
    kept = sample.run("--keep=0.2:0.8")
    used = engine.counts["generations"] - before
    assert [row["N"] for row in kept] == [1, 4, 7, 10]
    assert all(0.2 <= row["pass_rate"] <= 0.8 and row["rollouts"] < 16 for row in kept)
    assert used == 8 * 8 + sum(row["rollouts"] for row in kept)
    assert f"saved {1 - used / (12 * 16):.0%}" in sample.out
    assert "4 rows were too hard and 4 too easy" in sample.out
    for row in kept:
        found = row["correct_completions"]
        assert found == whole[row["N"]]["correct_completions"][: len(found)]

    collected = sample.run("--until-correct=2", output="two.jsonl")
    for row, full in zip(collected, whole, strict=True):
        assert row["correct_completions"] == full["correct_completions"][:2]
        assert row["pass_rate"] == len(row["correct_completions"]) / row["rollouts"]
    assert [row["rollouts"] for row in collected[:3:2]] == [16, 2]

    both = sample.run("--keep=1/16:15/16", "--until-correct=3", output="both.jsonl")
    assert [(row["N"], len(row["correct_completions"])) for row in both] == [
        (n, 3) for n in (1, 4, 7, 10)
    ]


def test_results_do_not_depend_on_batching(sample, engine, request):
    at_once = sample.run("--keep=0:0.8", output="at-once.jsonl")
    request.getfixturevalue("small_batches")
    assert sample.run("--keep=0:0.8") == at_once


def test_a_slow_row_holds_up_no_other_and_a_stop_loses_none(sample, engine, small_batches):
    """One rollout of the first batch hangs, so nothing can be written while the others finish."""
    flags = ["--keep=0.2:1", "--rollouts=8"]
    before = engine.counts["generations"]
    expected = sample.run(*flags, output="whole.jsonl")
    needed, before = engine.counts["generations"] - before, engine.counts["generations"]

    def stop_at_the_last_row(self):
        if self._store.state.counts.rows == 11:
            raise KeyboardInterrupt

    engine.faults.append("hang")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler.Sampler, "_show_progress", stop_at_the_last_row)
        assert main(sample.arguments(*flags)) == 130
    assert "stopped with 11 of 12 rows done" in sample.capsys.readouterr().out
    wait_until(lambda: engine.running == 0, "the open batch to be cancelled")
    assert sample.run(*flags) == expected
    assert needed <= engine.counts["generations"] - before < needed + 8

    before = engine.counts["generations"]
    assert sample.run(*flags) == expected
    assert ("already complete" in sample.out, engine.counts["generations"]) == (True, before)


def test_a_kill_in_the_middle_of_a_line_is_mended(sample, small_batches):
    def append_half(self, rest):
        with self.output.open("ab") as file:
            file.write(rest[:-9])
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SampleStore, "_append", append_half)
        assert main(sample.arguments("--rollouts=2")) == 130
    assert not Path("out.jsonl").read_text().endswith("\n")
    assert sample.run("--rollouts=2") == sample.run("--rollouts=2", output="whole.jsonl")


def test_it_resumes_after_kill_9_of_the_real_command(sample, engine):
    sample.write(rows_of(60))
    expected = sample.run("--until-correct=1", "--rollouts=2", output="whole.jsonl")
    engine.faults.extend([None] * 40 + ["hang"])
    command = [*VIGOR, *sample.arguments("--until-correct=1", "--rollouts=2")]
    with running(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith("checking ")
        assert any(line.startswith("59/60 rows, ") for line in process.stderr)
        assert "another `vigor sample`" in sample.refusal("--until-correct=1", "--rollouts=2")
        children = psutil.Process(process.pid).children(recursive=True)
        for each in (*children, process):
            os.kill(each.pid, signal.SIGKILL)
        wait_until_gone(children)
    assert Path("out.jsonl").read_text().count("\n") < 60
    assert sample.run("--until-correct=1", "--rollouts=2") == expected
    wait_until(lambda: engine.running == 0, "the killed command's batch to be cancelled")


def test_changes_that_would_mix_results_are_refused(sample, tiny_model):
    written = sample.run("--rollouts=2")
    other = shutil.copytree(tiny_model, "copy")
    harmless = ["--optimizer.lr=1", "--data.eval=absent.jsonl", f"--model.name={other}"]
    assert sample.run("--rollouts=2", *harmless) == written
    with Path("copy/model.safetensors").open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"1234")
    for flags, cause in {
        ("--rollouts=3",): "the flags were --rollouts 2, and are now --rollouts 3",
        ("--rollouts=2", "--sampling.top_p=0.5"): "sampling.top_p was 1.0 and is now 0.5",
        ("--rollouts=2", "--data.instruction=Go."): "data.instruction was unset",
        ("--rollouts=2", "--model.name=copy"): "the model has changed",
    }.items():
        assert cause in sample.refusal(*flags)
    sample.write(rows_of(12)[::-1])
    assert "the training rows, or their" in sample.refusal("--rollouts=2")
    assert lines("out.jsonl") == written
    Path("out.jsonl").unlink()
    assert [row["N"] for row in sample.run("--rollouts=1")] == list(range(12))[::-1]


def test_data_that_is_written_to_meanwhile_stops_it(sample, small_batches, monkeypatch):
    monkeypatch.setattr(sampler.Sampler, "_show_progress", lambda _: sample.write(rows_of(11)))
    assert "while it was being sampled" in sample.refusal("--rollouts=1")


def test_a_win_that_misses_the_threshold_is_named_in_the_summary(sample):
    sample.write([row | {"pays": 0.8} for row in rows_of(3)])
    flags = ["--rollouts=4", f"--rewards.correct.function={ROW_PLUGIN}"]
    for _ in ("sampling", "already complete"):
        assert not any(row["pass_rate"] for row in sample.run(*flags))
        assert "the best scored 0.8, under batch.success_threshold (1)" in sample.err
    rows = sample.run(*flags, "--batch.success_threshold=0.8", output="lower.jsonl")
    assert any(row["pass_rate"] for row in rows) and "threshold" not in sample.err


def test_no_other_file_is_overwritten(sample):
    Path("notes.jsonl").write_text("mine")
    assert "has no record of writing it" in sample.refusal(output="notes.jsonl")
    assert "one of the config's data files" in sample.refusal(output="rows.jsonl")
    assert "notes.jsonl exists" in sample.refusal("--sft=notes.jsonl")
    assert (Path("notes.jsonl").read_text(), lines("rows.jsonl")) == ("mine", rows_of(12))
    sample.run("--rollouts=1")
    assert "one of the config's data files" in sample.refusal("--data.train=out.jsonl")
    with claimed(Path("out.jsonl")):
        refusal = sample.refusal("--rollouts=1")
    assert f"another `vigor sample` (on {socket.gethostname()})" in refusal
    whole = Path("out.jsonl").read_text()
    for edited in (whole + "{}\n", whole[:-1], whole.replace("never", "NEVER")):
        Path("out.jsonl").write_text(edited)
        assert "has been changed since it was written" in sample.refusal("--rollouts=1")
        assert Path("out.jsonl").read_text() == edited


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--keep 20:80", "--keep takes two pass rates from 0 to 1"),
        ("--keep 0.5", "--keep takes two"),
        ("--keep nan:1/0", "--keep takes two"),
        ("--keep 0.8:0.2", "--keep: the band's low end, 0.8, is above"),
        ("--keep 0.3:0.4 --rollouts 4", "no pass rate of 4 rollouts lies from 0.3 to 0.4"),
        ("--keep 0:0 --until-correct 1", "allows 0 of 16 rollouts to be correct"),
        ("--keep 0:0.5 --rollouts 300", "--rollouts must be from 1 to 256 with --keep"),
        ("--rollouts 0", "--rollouts must be from 1 to 4,096"),
        ("--until-correct 17", "--until-correct must be from 1 to --rollouts, which is 16"),
        ("--confidence 0.9", "--confidence goes with --keep"),
        ("--output out.parquet", "end its name with .jsonl"),
        ("--output .", "is not a regular file"),
        ("--sft out.jsonl", "name the same file"),
        ("--model other", "given by URL are used as they are"),
    ],
)
def test_flags_that_make_no_sense_are_refused(sample, flags, message):
    assert message in only_error(sample.refusal(*flags.split()))


def test_a_row_that_cannot_be_scored_gets_no_pass_rate_and_is_tried_again(sample, small_batches):
    unknown = {"task": {"type": "custom", "name": "unknown"}}
    sample.write([row | unknown if row["N"] in (2, 3) else row for row in rows_of(12)])
    assert "2 of a batch's 2 rows could not be scored" in sample.refusal("--rollouts=2")
    written = sample.run("--rollouts=2")
    assert [row["N"] for row in written] == [0, 1, *range(4, 12)]
    assert "2 rows could not be scored, and are not written" in sample.err
    assert "row-3: " in sample.err
    sample.write([row | unknown for row in rows_of(2)])
    for _ in range(2):
        assert "no row could be scored" in sample.refusal(output="none.jsonl")
    sample.write(rows_of(2))
    assert len(sample.run("--rollouts=1", output="none.jsonl")) == 2


def test_a_row_that_failed_once_is_written_by_the_next_command(sample, engine):
    sample.write(rows_of(3))
    engine.faults.append(400)
    assert len(sample.run("--rollouts=1")) == 2
    assert sorted(row["N"] for row in sample.run("--rollouts=1")) == [0, 1, 2]
    assert "could not be scored" not in sample.err


def test_an_outage_is_no_pass_rate(sample, engine):
    engine.loop.call_soon_threadsafe(engine.gate.clear)
    try:
        assert "failed" in sample.refusal("--rollouts=1", "--batch.deadline_s=0.5")
    finally:
        engine.loop.call_soon_threadsafe(engine.gate.set)
    assert lines("out.jsonl") == []
    assert [row["pass_rate"] for row in sample.run("--rollouts=1")[2::3]] == [1] * 4


def test_rows_are_sent_again_if_the_allocator_loses_them(sample, engine, allocator, monkeypatch):
    expected, restarts = sample.run("--rollouts=1", output="whole.jsonl"), []

    def restart_at_the_last_row(self):
        if self._store.state.counts.rows == 11 and not restarts:
            allocator.kill()
            restarts.append(allocator.start())

    monkeypatch.setattr(sampler.Sampler, "_show_progress", restart_at_the_last_row)
    engine.faults.append("hang")
    assert (sample.run("--rollouts=1"), len(restarts)) == (expected, 1)


@pytest.mark.parametrize(
    ("age_s", "last_row_s", "is_sent_again"), [(61, 1, True), (61, 61, False), (5, 1, False)]
)
def test_a_batch_that_only_waited_its_turn_is_no_outage(age_s, last_row_s, is_sent_again):
    batches, now = OpenBatches(client=None), time.monotonic()
    batches._last_group_at = now - last_row_s
    batch = OpenBatch(Batch(**batch_of(1, deadline_s=60)), {}, started_at=now - age_s)
    failure = BatchFailed("batch", Summary(status="failed", groups=0, rollouts=0))
    assert batches.may_be_sent_again(batch, failure) == is_sent_again


def test_services_that_it_starts_stay_apart_from_the_configs_run(sample, monkeypatch):
    launched = []
    monkeypatch.setattr(sampling, "launch", lambda config, *_, **__: launched.append(config) or 1)
    own = ["sample", "train.toml", "--output=out.jsonl", "--allocator.redis=redis://127.0.0.1:1"]
    with RunFolder(Path("runs/train")).claimed():
        before = sorted(Path("runs").rglob("*"))
        assert main([*own, f"--engine.url={sample.url}"]) == 1
        assert "a second allocator on engine.url" in sample.capsys.readouterr().err
        main(own)
        assert sorted(Path("runs").rglob("*")) == before
    [config] = launched
    assert (config.allocator.redis, config.allocator.lookahead) == (None, False)


def test_only_the_part_correct_decides(sample):
    shaping = ["--rewards.form.format=boxed", "--rewards.form.weight=5"]
    plain = sample.run("--keep=0.2:0.8", output="plain.jsonl")
    assert sample.run("--keep=0.2:0.8", *shaping) == plain


def test_its_own_output_gets_new_rollouts(sample):
    once = sample.run("--rollouts=4", output="once.jsonl")
    twice = sample.run("--rollouts=4", "--data.train=once.jsonl")
    assert [row.keys() for row in twice] == [row.keys() for row in once]
    assert twice[2]["correct_completions"] != once[2]["correct_completions"]


def test_a_mix_is_reported_by_source(sample):
    tables = "[{name='a', path='rows.jsonl'}, {name='b', path='rows.jsonl', instruction='Go.'}]"
    written = sample.run("--rollouts=1", "--keep=1:1", f"--data.train={tables}")
    origins = [json.loads(row["vigor_origin"]) for row in (written[0], written[-1])]
    assert origins == [{"source": "a"}, {"source": "b", "settings": {"instruction": "Go."}}]
    assert f"b: {sum('Go.' in row['vigor_origin'] for row in written)} of 12 rows" in sample.out


def test_pairs_for_fine_tuning_have_the_prompt_that_was_asked(sample):
    begun = [{"role": "user", "content": "always"}, {"role": "assistant", "content": "So:"}]
    prompts = [{"question": "never"}, {"question": "always"}, {"prompt": "always"}]
    sample.write([row | {"answer": ANSWER} for row in (*prompts, {"prompt": begun})])
    flags = ["--rollouts=1", "--data.instruction=Go."]
    texts = [text for row in sample.run(*flags) for text in row["correct_completions"]]
    for _ in range(2):
        sample.run(*flags, "--sft=pairs.jsonl")
    asked = [{"role": "user", "content": "always\n\nGo."}]
    assert lines("pairs.jsonl") == [
        {"prompt": asked, "completion": [{"role": "assistant", "content": texts[0]}]},
        {"prompt": "always\n\nGo.", "completion": texts[1]},
        {"prompt": asked, "completion": [{"role": "assistant", "content": "So:" + texts[2]}]},
    ]


def test_completions_that_were_cut_off_are_reported_and_not_fine_tuned_on(sample):
    anything = "{type='custom', name='starts_in_ascii'}"
    flags = ["--rollouts=2", "--sampling.max_tokens=1", f"--data.task={anything}"]
    assert {row["pass_rate"] for row in sample.run(*flags, "--sft=pairs.jsonl")} == {1}
    whole = len(lines("pairs.jsonl"))
    cut_off = int(re.search(r"(\d+) correct completions were cut off", sample.err)[1])
    assert 0 < whole <= 24 - cut_off < 12
    assert f"{cut_off / 24:.0%} of the rollouts were cut off" in sample.err


def test_a_live_run_keeps_its_pool_and_its_turn(sample, services, monkeypatch):
    """On the real engine."""
    sample.url, most_open = services["allocator"].url, []
    monkeypatch.setattr(
        sampler.Sampler, "_show_progress", lambda self: most_open.append(self._batches.rows)
    )
    monkeypatch.setattr(sampler, "_OPEN_ROLLOUTS_BESIDE_A_RUN", 4)
    flags = ["--rollouts=1", "--sampling.max_tokens=1"]
    with Client(sample.url) as run:
        run.begin_run("live")
        run.set_policy({"version": 3, "path": load_config("train.toml").model.name})
        assert len(sample.run(*flags)) == 12
        policy = run.policy()
        assert (policy.run, policy.run_status, policy.version) == ("live", "live", 3)
    assert "that run is live" in sample.err
    assert max(most_open) <= 4


def test_engines_that_hold_other_weights_do_not_continue_it(sample, engine, services):
    sample.write(rows_of(3))
    engine.faults.append(400)
    sample.run("--rollouts=1")
    sample.url = services["allocator"].url
    assert "since the engines held sim and now hold" in sample.refusal("--rollouts=1")


def test_an_agents_correct_episodes_are_written_turn_by_turn(sample, services, tiny_model):
    """On the real engine."""
    sample.url = services["allocator"].url
    sample.write([{"question": "Play."}, {"question": "Fail.", "raises": True}])
    flags = ["--agent.name=forks", "--sampling.max_tokens=2", "--until-correct=1"]
    with agents_service(tiny_model, sample.url):
        [row] = sample.run(*flags, "--sft=pairs.jsonl")
    [turns] = row["correct_episodes"]
    assert [turn["parent"] for turn in turns] == [None, 0, 0, 1, None]
    assert "KeyError" in sample.err


def test_the_manuals_commands_work_and_their_output_trains(sample, services):
    for script in examples("docs/sample.md", "sh"):
        for _, name, config, *flags in map(shlex.split, script.splitlines()):
            if name == "sample":
                assert main([name, config, *flags, f"--allocator.url={sample.url}"]) == 0
            else:
                small = ["--run.steps=1", "--batch.prompts=2", "--sampling.max_tokens=2"]
                run = Experiment(Path(config).absolute(), services["allocator"].url)
                folder = run.train("runs/kept", *flags, *small, "--strategy.rounds=1")
    assert len(steps(folder)) == 1
    assert [row["rollouts"] for row in lines("measured.jsonl")] == [16] * 4
    assert len(lines("pairs.jsonl")) == 2 * 8
