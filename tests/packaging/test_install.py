import json
import re
import sys

import pytest

from tests.support.deployment import logged_steps
from tests.support.processes import ROOT

pytestmark = pytest.mark.timeout(1500)


def test_a_newcomer_trains_from_a_wheel_and_from_a_git_url(environment, tiny_model):
    pip = f"pip install --quiet --constraint {ROOT}/constraints.txt"
    train = f"cd first && vigor train train.toml --model.name {tiny_model} --run.steps 1"
    first = environment.folder / "first"

    environment.run(f"{sys.executable} -m build --outdir dist {ROOT}")
    (wheel,) = environment.folder.glob("dist/*.whl")
    environment.run(f"{pip} 'vigor-rl[all] @ file://{wheel}'; vigor init first; {train}")
    assert logged_steps(first / "runs/first") == [0, 1]
    assert (first / "runs/first/report.html").exists()

    # The second run follows the config's own advice, and scores with reward.py.
    config = first / "train.toml"
    config.write_text(re.sub(r"(?m)^# (task|\[verifier|plugins)", r"\1", config.read_text()))
    environment.run(f"pip uninstall --yes vigor-rl; {pip} 'vigor-rl[all] @ git+file://{ROOT}'")
    environment.run(f"{train} --run.dir runs/second")
    last_line = (first / "runs/second/metrics.jsonl").read_text().splitlines()[-1]
    assert 0 < json.loads(last_line)["reward"] < 1
