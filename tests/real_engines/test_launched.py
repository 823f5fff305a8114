"""`vigor train` starts each server itself, here on a model with tied embeddings."""

import re

import pytest

from tests.support.processes import wait_until
from tests.support.real_engines import PLUGIN, Training, engine_section
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All at once, since most of their time goes to starting."""
    folder = tmp_path_factory.mktemp("launched")
    model = save_tiny_model(folder / "model", tie_word_embeddings=True)
    verifier = {"workers": 1, "plugins": [PLUGIN]}

    def start(name, kind, trainer, **more):
        sections = {"engine": engine_section(kind) | more, "verifier": verifier, "trainer": trainer}
        return Training(folder / name, model, steps=4, **sections)

    with (
        start("vllm", "vllm", {}) as vllm,
        start("sglang", "sglang", {}, transport="broadcast") as sglang,
        start("lora", "vllm", {"lora": {"rank": 5}}, colocate=True) as lora,
    ):
        runs = {"vllm": vllm, "sglang": sglang, "lora": lora}
        wait_until(lambda: {run.has_ended() for run in runs.values()} == {True}, "all", timeout=550)
        yield runs


def test_the_probe_catches_the_tied_reload_that_vllm_answers_with_200(runs):
    training = runs["vllm"]
    assert training.process.returncode == 1, training.output()
    assert "does not load all that it is sent" in training.output()
    assert not training.steps()
    assert "Traceback" not in training.output()
    log = (training.run_dir / "logs/engine.log").read_text()
    reloads = [line for line in log.splitlines() if '"POST /collective_rpc' in line]
    assert reloads
    assert all("200 OK" in line for line in reloads)


def test_sglang_is_trained_by_broadcast_alone(runs):
    training = runs["sglang"]
    assert training.process.returncode == 0, training.output()
    assert len(training.steps()) == 4
    print(f"the largest logprob gap was {training.assert_logprobs_matched():.1e}")
    log = (training.run_dir / "logs/engine.log").read_text()
    assert log.count("/update_weights_from_distributed") >= 4
    assert log.count("/init_weights_update_group") == 1
    assert "/update_weights_from_disk" not in log


def test_a_colocated_vllm_is_trained_by_adapters_alone(runs):
    training = runs["lora"]
    assert training.process.returncode == 0, training.output()
    assert len(training.steps()) == 4
    print(f"the largest logprob gap was {training.assert_logprobs_matched():.1e}")
    log = (training.run_dir / "logs/engine.log").read_text()
    assert log.count('"POST /v1/load_lora_adapter') == 6
    assert "/collective_rpc HTTP" not in log


def test_no_server_process_outlives_its_run(runs):
    for training in runs.values():
        assert len(training.descendants) > 4
        wait_until(training.has_left_nothing, "the servers' processes to end")


def test_each_engine_asks_for_a_key_that_no_log_shows(runs):
    for training in runs.values():
        log = (training.run_dir / "logs/engine.log").read_text()
        assert "401 Unauthorized" in log
        assert not re.search(r"\b[0-9a-f]{48}\b", log)
        assert "restarting" not in training.output()
    assert "<API key>" in (runs["sglang"].run_dir / "logs/engine.log").read_text()
