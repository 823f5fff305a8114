"""The report as a reader meets it, in a real browser."""

import contextlib
import math
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.docs import examples
from tests.support.processes import ROOT
from tests.support.written_runs import WrittenRun, chat, episode, group, rollout, sums
from vigor_cli.compare.analysis import Curve, analyse
from vigor_cli.compare.presentation import write_files
from vigor_cli.main import main
from vigor_trainer.report import write_report
from vigor_trainer.report.live import LiveReport
from vigor_trainer.report.page import renew_heartbeat
from vigor_trainer.report.runs import RunReader, write_runs

MARKUP = '</script><!--<script><img src=x onerror="document.title=1">&amp;'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def page_and_log():
    """One tab for all the tests, since starting another takes longer than most of them."""
    with chromium() as browser:
        page, log = browser.new_page(), []
        page.on("pageerror", lambda error: log.append(str(error)))
        page.on("console", lambda said: said.type == "error" and log.append(said.text))
        page.on("request", lambda sent: sent.url.startswith("file:") or log.append(sent.url))
        yield page, log


@pytest.fixture
def visit(page_and_log):
    """Fails the test on any script error, breach of the page's policy, or request."""
    page, log = page_and_log

    def visit(path, width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        return page

    yield visit
    page.goto("about:blank")
    problems, log[:] = list(log), []
    assert not problems


def written(path, steps=10, **sections):
    run = WrittenRun(path, **sections)
    for step in range(1, steps + 1):
        add_step(run, step)
    return run


def add_step(run, step):
    groups = [sums(1, [2, 3]), sums(12, [24, 24]), sums(3, [7, 7, None])]
    scores = {"eval_reward": step / 50} if step % 5 == 0 else {}
    parts = {"correct": 0.5, "format": 0.25}
    source_of = {"row-1": "easy", "row-12": "easy", "row-3": "hard"}.get
    run.add_step(groups, source_of, reward=step % 2, rewards=parts, **scores)


def reported(*runs):
    write_report([run.folder.path for run in runs], runs[0].folder.report)
    return runs[0].folder.report


def chart(page, title):
    return page.get_by_role("group", name=f"Chart: {title}", exact=True)


def tip(page, title, *keys):
    """The tooltip after those keys."""
    page.evaluate("new Promise(requestAnimationFrame)")
    chart(page, title).focus()
    expect(chart(page, title).locator("canvas")).to_be_visible()
    for key in keys:
        page.keyboard.press(key)
    expect(chart(page, title).locator(".tip")).to_be_visible()
    return " ".join(chart(page, title).locator(".tip").inner_text().split())


def drag(page, title, start, end):
    box = chart(page, title).locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 20, steps=2)
    page.mouse.up()
    page.mouse.move(0, 0)  # Or a later scroll could move a chart under it.


def test_charts_answer_to_the_mouse_and_the_keyboard(visit, tmp_path):
    page = visit(reported(written(tmp_path / "run")))
    expect(page.locator(".tiles")).to_contain_text("Held-out reward0.200 from 0.100")
    chart(page, "Reward").locator(".u-over").hover()
    expect(chart(page, "Reward").locator(".tip")).to_have_text("step 5training1held-out0.1")

    drag(page, "Reward", 0.25, 0.65)
    assert tip(page, "Entropy", "Home") == "step 3 Entropy 0.5"
    assert tip(page, "Reward", "End").startswith("step 6 training 0 ")
    page.keyboard.press("0")
    page.get_by_role("slider").press("ArrowRight")
    assert "step 9 training 0.3333 unsmoothed 1" in tip(page, "Reward", "End", "ArrowLeft")
    page.get_by_role("button", name="Rollouts").click()
    assert tip(page, "Reward by part", "End").startswith("70 rollouts correct 0.5")
    page.get_by_role("button", name="Time").click()
    assert tip(page, "Reward by source", "End").startswith("20 s easy 0.75")
    assert (
        tip(page, "Rollouts by group", "End") == "20 s mixed 28.6% all right 28.6% all wrong 42.9%"
    )
    expect(page.locator("#time .legend").first).to_have_text("generate: 15 strain: 5 s")
    page.get_by_label("Metric", exact=True).fill("sources/hard")
    expect(page.locator("#metrics h3")).to_have_text(
        ["sources/hard/prompts", "sources/hard/reward"]
    )


def test_groups_are_filtered_and_read_whole(visit, tmp_path):
    page = visit(reported(written(tmp_path / "run")))
    rows, chosen = (
        page.get_by_role("listbox").get_by_role("option"),
        page.locator(".browser .group"),
    )
    expect(rows).to_have_count(30)
    page.get_by_label("Steps", exact=True).fill("3-4")
    expect(rows).to_have_count(6)
    page.get_by_label("Text", exact=True).fill("row-1")
    expect(rows).to_have_count(2)
    page.get_by_label("Text", exact=True).fill("")
    page.get_by_label("Outcome", exact=True).select_option("all wrong")
    page.get_by_role("listbox").press("ArrowDown")
    text = " ".join(chosen.inner_text().split())
    assert text.startswith("row-3 step 3 · hard · 0 of 3 rollouts right")
    assert "user What is 3 + 3? gold 6" in text
    assert "wrong answer found 7 reward 0 advantage -0.5 3 tokens finished reply It is 7." in text
    assert "verifier answer: 7" in text and "cut off no answer found" in text
    assert "im_start" not in text

    failing = page.locator("#failing details").first
    expect(failing).to_have_text("row-3 What is 3 + 3?62 of 3: 730 rollouts in 10 steps")
    failing.locator("summary").press("Enter")
    expect(failing).to_contain_text("It is 7.")


def test_an_episode_is_read_turn_by_turn_and_a_long_reply_unfolds(visit, tmp_path):
    run, long = WrittenRun(tmp_path / "run"), "a" * 900 + "middle" + "z" * 900
    clue = "\n<|im_start|>tool\nHigher.<|im_end|>\n<|im_start|>assistant\n"
    turns = [(None, chat("Guess."), "5<|im_end|>"), (0, clue, "7"), (0, clue, long)]
    run.add_step([(group("game", "", [episode(turns)]), None)])
    shown = visit(reported(run)).locator(".rollout")
    text = " ".join(shown.inner_text().split())
    assert "turn 1 5 tool Higher. turn 2 7 Turn 3 goes on from turn 1 tool Higher. turn 3 a" in text
    assert "middle" not in text
    shown.get_by_role("button", name="more characters").press("Enter")
    expect(shown).to_contain_text(long)


def test_text_stays_text_wherever_it_comes_from(visit, tmp_path):
    run = WrittenRun(tmp_path / "<b>&run", model={"name": MARKUP})
    odd = {"detail": MARKUP, "found_answer": MARKUP, "advantage": math.nan}
    parts = {MARKUP: 1, "__proto__": 0}
    rollouts = [rollout(0, MARKUP + "\u2028", False, rewards=parts, **odd)]
    groups = [(group(MARKUP, chat(MARKUP), rollouts), [MARKUP]), sums(1, [2])]
    run.add_step(groups, str, grad_norm=math.inf, loss=math.nan)
    samples = run.folder.samples.path
    samples.write_text(samples.read_text().replace("\\u2028", "\\ud800"))
    page = visit(reported(run))
    assert page.title() == "Stopped: <b>&run · vigor-rl"
    assert page.locator(".browser .group").inner_text().count(MARKUP) == 7
    expect(page.locator(".browser .group")).to_contain_text("advantage NaN")
    assert page.evaluate("document.querySelector('.rollout .text').textContent.at(-1) == '\\ud800'")
    assert MARKUP in tip(page, "Reward by part", "End")
    assert MARKUP in tip(page, "Reward by source", "End")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 3)


def test_a_diagnosis_leads_the_page_which_fits_a_phone_in_the_dark(visit, tmp_path):
    run = WrittenRun(tmp_path / "run")
    for _ in range(6):
        run.add_step([sums(row, [None] * 8) for row in range(8)])
    page = visit(reported(run), width=360)
    expect(page.locator(".diagnosis.current").first).to_contain_text("sampling.max_tokens")
    page.get_by_role("button", name="Dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 23)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_manuals_runs_are_overlaid(visit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "runs/quickstart", steps=3)
    written(tmp_path / "runs/grpo", steps=4, strategy={"name": "uniform"})
    for example in examples("docs/report.md", "sh"):
        assert main(example.split()[1:]) == 0
    page = visit(tmp_path / "both.html")
    assert tip(page, "Entropy", "End") == "step 4 quickstart 0.5 step 3 grpo 0.5"
    expect(page.locator("#settings")).to_contain_text("strategy.namevigoruniform")
    page.get_by_role("button", name="grpo").click()
    assert tip(page, "Entropy", "End") == "step 3 quickstart 0.5"
    page = visit(tmp_path / "runs/quickstart/report-2-3.html")
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(6)


def test_a_run_of_the_release_and_one_with_no_step_open(visit, tmp_path):
    write_report([ROOT / "tests/fixtures/run_format_1"], tmp_path / "old.html")
    page = visit(tmp_path / "old.html")
    expect(page.locator(".state")).to_have_text("Done")
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(12)
    assert tip(page, "Rollouts cut off", "Home", "ArrowRight").startswith("step 2 Rollouts cut off")
    page = visit(reported(WrittenRun(tmp_path / "new")))
    expect(page.get_by_text("No step has ended yet.")).to_be_visible()


def test_a_comparison_has_bands(visit, tmp_path):
    def curves(gain):
        return [Curve([0, 100], [0, 9], [0.1, gain + seed / 100], 0) for seed in (-1, 0, 1)]

    page = visit(write_files(analyse({"slow": curves(0.3), MARKUP: curves(0.6)}, 100), tmp_path))
    expect(page.locator(".verdicts")).to_contain_text(f"{MARKUP} has a higher final score")
    assert "100 rollouts slow 0.3 0.2752 to 0.3248" in tip(page, "Held-out reward", "End")


def test_a_live_page_follows_its_run_and_keeps_the_readers_place(visit, tmp_path):
    run = written(tmp_path / "run")
    with LiveReport(run.folder, 0, 20, pytest.fail):
        while not run.folder.report.exists():
            time.sleep(0.01)
        page = visit(run.folder.report)
        expect(page.locator(".state")).to_have_text("Live")
        drag(page, "Reward", 0.25, 0.65)
        page.get_by_label("Outcome", exact=True).select_option("mixed")
        page.get_by_role("listbox").press("ArrowDown")
        place = page.get_by_role("listbox").bounding_box()
        add_step(run, 11)
        run.finish()
    expect(page.locator(".state")).to_have_text("Done")
    expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(11)
    expect(page.locator(".browser h3")).to_contain_text("row-1 step 9")
    expect(page.get_by_role("listbox")).to_be_focused()
    assert page.get_by_role("listbox").bounding_box() == pytest.approx(place, abs=1)
    assert tip(page, "Reward", "End").startswith("step 6 ")


def test_a_killed_run_is_told_from_a_long_step_by_its_heartbeat(visit, tmp_path, monkeypatch):
    run, an_hour_ago = written(tmp_path / "run", steps=1), time.time() - 3600
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: an_hour_ago)
        shown = RunReader(run.folder.path, "run").for_page(is_live=True)
        write_runs([shown], run.folder.report, by_trainer=True)
    page = visit(run.folder.report)
    expect(page.locator(".state")).to_have_text("Stopped")
    expect(page.locator(".banner")).to_contain_text("killed")
    renew_heartbeat(run.folder.report)
    expect(page.locator(".state")).to_have_text("Live")
    expect(page.locator(".banner")).to_be_hidden()


@contextlib.contextmanager
def served(folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_served_page_gives_its_data_only_to_its_own_origin(page_and_log, tmp_path):
    page, log = page_and_log
    write_report([written(tmp_path / "run", steps=1).folder.path], tmp_path / "report.html")
    add_frame = """(src) => new Promise((onload) => {
        window.heard = [];
        onmessage = (event) => heard.push(event.data);
        const frame = document.createElement("iframe");
        document.body.append(Object.assign(frame, { src, name: "reread 0", onload }));
    }).then(() => null)"""
    with served(tmp_path) as own, served(tmp_path) as other:
        for origin, answers in ((own, 1), (other, 0)):
            page.goto(origin)
            page.evaluate(add_frame, f"{own}/report.html")
            page.frames[1].evaluate("parent.postMessage('last', '*')")
            page.wait_for_function("heard.includes('last')")
            assert page.evaluate("heard.length") == answers + 1
    page.goto("about:blank")
    log.clear()
