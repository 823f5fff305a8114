"""The commands beside a run that is alive, with engines that are idle as in any training phase."""

import shutil

import httpx
import pytest

from tests.support.processes import free_port
from tests.support.training import Experiment, steps
from vigor_client import AllocatorError, Client
from vigor_trainer.config import load_config
from vigor_trainer.doctor.checklist import Checklist
from vigor_trainer.doctor.examination import examine
from vigor_trainer.evaluation import evaluate_once
from vigor_trainer.lease import begin_run

BRIEF = ("--run.steps=1", "--data.eval=null")


def doctor_failures(experiment, capsys):
    with experiment.folder("doctor").claimed():
        config = load_config(experiment.config, experiment.arguments("doctor"))
        examine(config, [experiment.url], Checklist())
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL")]


def test_no_command_displaces_a_live_run_and_an_ended_one_holds_up_none(
    experiment, tiny_model, capsys
):
    with Client(experiment.url) as live:
        live.begin_run("live")
        live.set_policy({"version": 21, "path": str(tiny_model)})
        (failure,) = doctor_failures(experiment, capsys)
        assert "pool" in failure and "'live' is alive" in failure
        config = load_config(experiment.config, experiment.arguments("eval"))
        evaluate_once(config, [experiment.url], name="", as_json=False, output=None)
        assert "policy version 21" in capsys.readouterr().out
        with pytest.raises(AllocatorError, match="'live' is alive"):
            experiment.train("second", *BRIEF)
        assert (live.policy().run, live.policy().version) == ("live", 21)
    assert len(steps(experiment.train("second", *BRIEF))) == 1


def test_the_doctor_leaves_alone_a_run_that_may_be_alive(experiment, tiny_model, capsys):
    update = {"version": 21, "run": "by-curl", "path": str(tiny_model)}
    with httpx.Client(base_url=experiment.url, timeout=60) as http:
        http.put("/v1/policy", json=update).raise_for_status()
        (failure,) = doctor_failures(experiment, capsys)
        assert http.get("/v1/policy").json()["run"] == "by-curl"
        http.delete(failure.rpartition("DELETE ")[2]).raise_for_status()
        assert http.get("/v1/policy").json()["run_status"] == "ended"


def test_a_launch_takes_over_from_its_own_folders_last_but_not_from_a_copys(experiment):
    config = load_config(experiment.config, experiment.arguments("run"))
    folder, copy = experiment.folder("run"), experiment.folder("copy")
    with Client(experiment.url) as earlier, Client(experiment.url) as later, folder.claimed():
        for client in (earlier, later):
            folder.begin(config, "data")
            begin_run(client, folder)
        shutil.copytree(folder.path, copy.path)
        with pytest.raises(AllocatorError, match="is alive"):
            begin_run(earlier, copy)


def test_a_run_waits_for_an_absent_allocator_only_as_long_as_it_is_told(config_file):
    with pytest.raises(AllocatorError, match=r"tried for 0\.1 s"):
        Experiment(config_file, f"http://127.0.0.1:{free_port()}").train("run", "--run.wait_s=0.1")
