"""What a report holds of a run folder. test_browser.py has what a reader sees of it."""

import base64
import json
import shutil
import time

import numpy as np
import pytest

from tests.support.processes import ROOT
from tests.support.written_runs import WrittenRun, chat, episode, group, page_data, rollout, sums
from vigor_cli.main import main
from vigor_proto import VigorError
from vigor_trainer.report import curves, live, runs
from vigor_trainer.report.live import LiveReport
from vigor_trainer.report.runs import RunReader, write_runs


def report(path, *flags):
    assert main(["report", str(path), "-o", str(path / "page.html"), *flags]) == 0
    [run] = page_data(path / "page.html")["runs"]
    return run


def floats(text, kind="<f4"):
    return np.frombuffer(base64.b64decode(text), kind).tolist()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def run(tmp_path):
    return WrittenRun(tmp_path / "run")


def test_rollouts_are_counted_by_their_group_and_failing_prompts_ranked(run):
    run.add_step([sums(1, [2, 3]), sums(2, [4, 4, 4]), sums(3, [1, 2]), sums(4, [0, None])])
    run.add_step([sums(3, [6, 1]), sums(4, [9, 1, 9]), sums(5, [1, 2]), sums(6, [7, 7])])
    shown = report(run.folder.path)
    outcomes = [shown["totals"][f"outcomes/{k}"] for k in ("mixed", "all_right", "all_wrong")]
    assert outcomes == [4, 3, 11]
    assert floats(shown["training"]["axes"]["total_rollouts"], "<f8") == [9, 18]
    assert floats(shown["training"]["values"]["share/cut_off"]) == pytest.approx([1 / 9, 0])
    failing = shown["failing"]
    assert (failing["tried"], failing["unsolved"]) == (6, 3)
    assert [(each["id"], each["rollouts"], each["agreeing"]) for each in failing["listed"]] == [
        ("row-4", 5, 2),
        ("row-6", 2, 2),
        ("row-5", 2, 1),
    ]
    newest = failing["listed"][0]["group"]
    assert (newest["answer"], newest["rollouts"][0]["completion"]) == ("8", "It is 9.")


def test_a_shaped_reward_does_not_make_a_solved_prompt_a_failing_one(run):
    shaped = [rollout(0, "", True, reward=0.9, rewards={"correct": 1, "length": -0.1})]
    run.add_step([(group("row-1", "?", shaped), None)])
    assert report(run.folder.path)["failing"]["unsolved"] == 0


def test_following_a_run_gives_the_page_that_reading_it_afresh_gives(run):
    reader, page = RunReader(run.folder.path, "run"), run.folder.report
    lines = []
    for step in range(1, 9):
        lines.append(run.add_step([sums(step, [0, 0]), sums(step + 1, [2 * step + 2, 0])]))
        if step % 3 == 0:  # Scores come late, to the line of an earlier step.
            run.folder.metrics.put(lines[-2] | {"eval_reward": step / 8})
        write_runs([reader.for_page(False, unsettled_from=step)], page)
        assert page_data(page)["runs"] == [report(run.folder.path)]
    assert floats(report(run.folder.path)["held_out"]["values"]["eval_reward"]) == [3 / 8, 6 / 8]


def test_a_long_run_fits_the_pages_budget_and_covers_every_part_of_it(run, monkeypatch):
    monkeypatch.setattr(runs, "_GROUP_BYTES", 300_000)
    monkeypatch.setattr(runs, "_NUMBERS", 1000)
    texts = [rollout(index, f"start{'答<' * 2000}end", False) for index in range(4)]
    for step in range(1, 129):
        run.add_step([(group("row-1", chat("?"), texts), None)], reward=step)
    shown = report(run.folder.path)
    assert len(json.dumps(shown["groups"], ensure_ascii=False).encode()) < 300_000
    steps = {each["step"] for each in shown["groups"]["listed"]}
    assert {1, 32, 64, 96, 127, 128} <= steps and len(steps) == shown["groups"]["steps_shown"] < 20
    text = shown["groups"]["listed"][0]["rollouts"][0]["completion"]
    assert text.startswith("start") and text.endswith("end") and "left out" in text
    width = shown["training"]["lines_per_point"]
    assert width > 1 and floats(shown["training"]["values"]["reward"])[0] == (1 + width) / 2
    chosen = report(run.folder.path, "--steps", "50-51")["groups"]["listed"]
    assert [each["step"] for each in chosen] == [51, 50]


def test_a_step_whose_groups_do_not_all_fit_says_so(run, monkeypatch):
    monkeypatch.setattr(runs, "_GROUP_BYTES", 1500)
    run.add_step([sums(row, [0, 0]) for row in range(4)])
    shown = report(run.folder.path)["groups"]
    assert 0 < len(shown["listed"]) < 4 and shown["steps_cut"] == 1


@pytest.mark.parametrize(("steps", "rollouts", "turns"), [(2, 32, 300), (6, 1, 4000)])
def test_a_group_of_megabytes_crowds_out_no_other(run, monkeypatch, steps, rollouts, turns):
    monkeypatch.setattr(runs, "_GROUP_BYTES", 1_000_000)
    long = episode([(turn - 1 if turn else None, "c" * 99, "r" * 99) for turn in range(turns)])
    large = (group("large", "?", [long] * rollouts), None)
    for step in range(1, steps + 1):
        run.add_step([large if step == steps else sums(0, [0]), sums(1, [2, 3]), sums(2, [4])])
    shown = report(run.folder.path)["groups"]
    assert (shown["steps_shown"], shown["steps_cut"], len(shown["listed"])) == (steps, 0, 3 * steps)
    first = shown["listed"][0]
    assert (first["prompt_id"], first["group_size"]) == ("large", rollouts)
    kept_turns = [len(each["turns"]) for each in first["rollouts"]]
    assert 0 < sum(kept_turns) < rollouts * turns
    assert first.get("lacks_turns", False) == (kept_turns[0] < turns)


def test_the_first_scores_are_charted_with_their_error(run):
    run.folder.metrics.append([{"step": 0, "eval_reward": 0.25, "eval_error": 0.125}])
    run.add_step([sums(1, [2])], eval_reward=0.5, eval_error=0.0625)
    assert floats(report(run.folder.path)["held_out"]["values"]["eval_error"]) == [0.125, 0.0625]


def test_curves_keep_their_means_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(curves, "MOST_POINTS", 4)
    monkeypatch.setattr(curves, "MOST_CURVES", 2)
    kept = curves.Curves()
    for step in range(16):
        kept.add({"step": step} | ({"late": step} if step > 4 else {}))
    kept.add({"step": 16, "one too many": 1})
    shown = kept.for_page(1000)
    assert floats(shown["axes"]["step"], "<f8") == [3.5, 11.5, 16]
    assert floats(shown["values"]["late"]) == pytest.approx([6, 11.5, np.nan], nan_ok=True)
    assert kept.has_too_many and list(shown["values"]) == ["late"]


def test_a_run_of_the_release_and_its_later_steps_are_all_shown(tmp_path, run):
    old = shutil.copytree(ROOT / "tests/fixtures/run_format_1", tmp_path / "old")
    run.step = 3
    run.add_step([sums(1, [2, 3, 2])])
    for name in ("metrics.jsonl", "history.jsonl", "samples.jsonl"):
        (old / name).write_text((old / name).read_text() + (run.folder.path / name).read_text())
    shown = report(old)
    assert [len(each["rollouts"]) for each in shown["groups"]["listed"]] == [3] + [1] * 12
    assert floats(shown["training"]["axes"]["step"], "<f8") == [1, 2, 3, 4]


def test_damaged_lines_are_passed_over_and_named(run):
    run.add_step([sums(1, [0, 0])])
    metrics = run.folder.metrics.path
    metrics.write_text("\ufeff" + metrics.read_text().replace('"step": 1', '"step": 1.0') + "\n")
    assert report(run.folder.path)["damaged"] == []
    for log in (run.folder.metrics, run.folder.history, run.folder.samples, run.folder.failures):
        with log.path.open("a") as file:
            file.write(
                '[1]\n\n{"step": "x"}\n{"step": 1, "prompt_id": 7, "prompts": 3}\n{"step": 2'
            )
    shown = report(run.folder.path)
    assert (shown["step"], shown["failing"]["unsolved"]) == (1, 1)
    assert len(shown["damaged"]) == 4


def test_a_report_says_whether_a_trainer_holds_the_folder(run):
    assert report(run.folder.path)["state"] == "stopped"
    with run.folder.claimed():
        assert report(run.folder.path)["state"] == "live"
        assert main(["report", str(run.folder.path)]) == 0
        assert not run.folder.report.exists()  # That file is the trainer's to write.
        run.add_step([sums(1, [2])])
        run.finish()
        assert report(run.folder.path)["state"] == "done"


def test_the_trainer_beats_between_steps_and_says_why_it_stopped(run, monkeypatch):
    monkeypatch.setattr(live, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(live, "_LONGEST_PAUSE_S", 0)
    page = run.folder.report
    with pytest.raises(VigorError), LiveReport(run.folder, 0, 5, pytest.fail):
        until(page.exists)
        first = page.read_bytes()
        until(lambda: page.read_bytes() != first)
        assert page.read_bytes()[70:] == first[70:]
        assert main(["report", str(run.folder.path)]) == 0
        until(lambda: page_data(page)["follows"])
        raise VigorError("the engine died")
    [shown] = page_data(page)["runs"]
    assert (shown["state"], shown["error"]) == ("stopped", "the engine died")


def test_the_page_has_no_credentials_that_an_error_or_an_old_folder_holds(run):
    redis = "redis://db/0?password=hunter2"
    run.record.config["allocator"]["redis"] = redis
    run.record.changes = [f'after step 1: allocator.redis was unset and is now "{redis}"']
    run.folder.save(run.record)
    with pytest.raises(VigorError), LiveReport(run.folder, 0, 5, pytest.fail):
        raise VigorError("cannot reach the allocator at http://x:hunter2@host: refused")
    assert "hunter2" not in run.folder.report.read_text()
    [shown] = page_data(run.folder.report)["runs"]
    assert shown["error"] == "cannot reach the allocator at http://host: refused"


def test_a_report_that_cannot_be_written_is_only_a_warning(run):
    run.folder.report.mkdir()
    warnings = []
    with LiveReport(run.folder, 0, 5, warnings.append):
        until(lambda: warnings)
    assert "report.html" in warnings[0]
    assert not list(run.folder.path.glob(".*partial"))


def test_runs_of_one_name_are_told_apart(tmp_path):
    paths = [str(WrittenRun(tmp_path / parent / "run").folder.path) for parent in "ab"]
    assert main(["report", *paths, "--output", str(tmp_path / "both.html")]) == 0
    assert [each["name"] for each in page_data(tmp_path / "both.html")["runs"]] == paths


def test_a_folder_that_is_no_run(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1
    assert "not a run folder" in capsys.readouterr().err
