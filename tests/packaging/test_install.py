"""The two installs that have torch."""

import json
import os
import re
import shutil
import sys

import httpx
import pytest

from tests.support.deployment import logged_steps
from tests.support.docs import examples
from tests.support.environments import Environment, install_image
from tests.support.processes import ROOT, Server, free_port

pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def trainer_image(tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("image"))
    yield environment, *install_image(environment, "trainer")
    shutil.rmtree(environment.folder / "venv")


def test_the_trainer_image_serves_a_model_and_has_the_trainer(trainer_image, tiny_model):
    environment, program, arguments = trainer_image
    assert "train" in environment.run(f"{program} {' '.join(arguments)}")
    environment.run(
        "torchrun --module vigor_cli train --help; python -c 'import vigor_trainer.loop.start'"
    )
    port = free_port()
    command = [program, "serve", "engine", "--model", tiny_model, "--port", port]
    with Server(command, port, environment.variables) as server:
        assert httpx.get(f"{server.url}/v1/models").json()["data"]


def test_a_newcomer_trains_from_a_wheel_and_from_a_git_url(environment, trainer_image, tiny_model):
    # Unpacking and compiling torch again would take minutes. The image's other packages are all
    # among those of `[all]`, which is installed below.
    image, own = (
        next(each.folder.glob("venv/lib/*/site-packages"))
        for each in (trainer_image[0], environment)
    )
    shutil.rmtree(own)
    shutil.copytree(image, own, copy_function=os.link)
    environment.run("python -m pip uninstall --yes vigor-rl tensorboard")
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
