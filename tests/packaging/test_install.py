import json
import re
import sys

import pytest

from tests.support.deployment import logged_steps
from tests.support.docs import examples
from tests.support.processes import ROOT

pytestmark = pytest.mark.timeout(1500)


def test_a_newcomer_trains_from_a_wheel_and_from_a_git_url(environment, tiny_model):
    pinned = f"--quiet --constraint {ROOT}/constraints.txt"
    quickstart, _ = examples("README.md", "sh")
    install, init, train = quickstart.splitlines()
    train += f" --model.name {tiny_model} --run.steps 1"
    first = environment.folder / "first"

    environment.run(f"{sys.executable} -m build --outdir dist {ROOT}")
    (wheel,) = environment.folder.glob("dist/*.whl")
    environment.run(f"{install.replace('.', str(wheel))} {pinned}; {init}; {train}")
    assert logged_steps(first / "runs/first") == [0, 1]
    assert (first / "runs/first/report.html").exists()

    # The second run follows the config's own advice, and scores with reward.py.
    config = first / "train.toml"
    config.write_text(re.sub(r"(?m)^# (\[rewards|function|weight)", r"\1", config.read_text()))
    environment.run("pip uninstall --yes vigor-rl")
    # A repository of the sources as they are now, committed or not. Older pips insist on a host.
    environment.run(
        "mkdir source; cd source; tar -xf ../dist/*.tar.gz --strip-components 1; rm PKG-INFO;"
        "git init; git add .; git -c user.name=test -c user.email= commit --message sources"
    )
    url = f"git+file://localhost{environment.folder}/source"
    environment.run(f"pip install 'vigor-rl[all] @ {url}' {pinned}")
    environment.run(f"{train} --run.dir runs/second")
    last_line = (first / "runs/second/metrics.jsonl").read_text().splitlines()[-1]
    assert 0 < json.loads(last_line)["reward"] < 1
