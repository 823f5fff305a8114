import json
from html.parser import HTMLParser

import pytest

from vigor_cli.main import main
from vigor_trainer.report.charts import BOTTOM, LEFT, RIGHT, TOP, Series, line_chart

MARKUP = "</div><script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, text):
        self.texts.append(text.strip())


def write_run(folder, steps, **extra):
    folder.mkdir(parents=True)
    config = {"model": {"name": MARKUP}, "strategy": {"name": "vigor"}}
    (folder / "run.json").write_text(json.dumps({"format": 1, "config": config}))
    lines = [{"step": 0, "eval_reward": 0.125}] + [
        {
            "step": step,
            "generated_rollouts": 8,
            "wasted_rollouts": 2,
            "step_s": 2.0,
            "reward": step / steps,
            "group_sizes": {"2": 1, "6": 1},
            "time": {"generate": 1.5, "train": 0.5},
            **extra,
        }
        for step in range(1, steps + 1)
    ]
    samples = [
        {"step": step, "prompt": f"prompt {step}", "completion": MARKUP + "\ud800", "reward": 1}
        for step in range(1, steps + 1)
    ]
    for name, records in (("metrics", lines), ("samples", samples)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return folder


def test_a_report_gives_the_runs_figures_and_keeps_text_as_text(tmp_path):
    run = write_run(tmp_path / "run", 4, audit_prompts=4, audit_mixed=1)
    assert main(["report", str(run)]) == 0
    page = Page(run / "report.html")
    assert {"32", "8 s", "0.250 → 1.000", "25%", "25% of 16", "6 s · 75%"} <= set(page.texts)
    assert MARKUP + "?" in page.texts
    assert "script" not in page.tags
    assert not {"src", "href"} & page.attributes


def test_a_long_run_makes_a_small_page_with_its_first_and_last_samples(tmp_path):
    run = write_run(tmp_path / "run", 20_000)
    assert main(["report", str(run)]) == 0
    assert (run / "report.html").stat().st_size < 100_000
    assert {"prompt 1", "prompt 20000"} <= set(Page(run / "report.html").texts)


def test_runs_of_one_name_are_told_apart(tmp_path):
    runs = [str(write_run(tmp_path / parent / "run", 2)) for parent in "ab"]
    assert main(["report", *runs, "--output", str(tmp_path / "both.html")]) == 0
    assert set(runs) <= set(Page(tmp_path / "both.html").texts)


def test_a_run_with_no_step_yet(tmp_path):
    run = write_run(tmp_path / "run", 0)
    (run / "metrics.jsonl").unlink()
    assert main(["report", str(run)]) == 0
    assert "svg" not in Page(run / "report.html").tags


def test_a_folder_that_is_no_run(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1
    assert "not a run folder" in capsys.readouterr().err


@pytest.mark.parametrize("values", [[0], [-3, 7], [1e-7, 3e-7], [5, float("nan")], [-2e9]])
def test_every_point_is_inside_the_frame(values):
    chart = line_chart("", "", [Series("", list(enumerate(values)))])
    assert chart.series[0].points
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in chart.series[0].points)
