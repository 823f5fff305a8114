"""A config against services that were started without it."""

import json

import pytest
import torch

from vigor_client import Client
from vigor_proto import Engine, VigorError
from vigor_trainer.config import load_config
from vigor_trainer.config.learning import TrainerConfig
from vigor_trainer.connection import wait_for_engines
from vigor_trainer.learner import ranks


def engine(context, state="ready"):
    fields = {"id": "a", "url": "http://engine", "kind": "vllm", "model": "m", "workers": 1}
    return Engine(**fields, context_length=context, state=state)


@pytest.fixture
def warnings_of(tmp_path, monkeypatch):
    """Waits for engines, where the allocator lists each of `pools` in turn."""
    (tmp_path / "config.json").write_text(json.dumps({"max_position_embeddings": 32_768}))
    (tmp_path / "run.toml").write_text(
        f'model.name = "{tmp_path}"\ndata.train = "rows"\nallocator.url = "http://allocator"'
    )

    def wait(overrides, *pools):
        listings, warnings = iter(pools), []
        monkeypatch.setattr(Client, "engines", lambda _: next(listings))
        config = load_config(tmp_path / "run.toml", overrides.split())
        wait_for_engines(config, config.allocator.url, warnings.append)
        return " | ".join(warnings)

    return wait


@pytest.mark.parametrize("setting", ["engine.context_length", "sampling.max_tokens"])
def test_an_engine_that_would_cut_completions_is_refused(warnings_of, setting):
    with pytest.raises(VigorError, match=rf"{setting} is 8192, .* 4096 tokens.*--max-model-len"):
        warnings_of(f"--{setting}=8192", [engine(8192 * 2), engine(4096)])


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("--engine.context_length=1024", "the engines allow 4096"),
        ("--data.max_prompt_tokens=3000 --sampling.max_tokens=2000", "add up to 5000"),
        ("--engine.replicas=8", "engine.replicas is 8, but the running engines have 1"),
        ("--engine.kind=sglang", "the running engines have vllm"),
        (
            "--engine.memory_fraction=0.5 --verifier.plugins=a:b",
            "fraction, verifier.plugins cannot",
        ),
    ],
)
def test_a_setting_that_does_not_apply_is_named(warnings_of, overrides, warning):
    assert warning in warnings_of(overrides, [engine(4096)])


def test_engines_that_match_draw_no_warning(warnings_of):
    assert not warnings_of("--engine.context_length=4096 --engine.kind=vllm", [engine(4096)])


def test_the_record_of_an_earlier_server_is_waited_out(warnings_of):
    assert not warnings_of("--engine.context_length=8192", [engine(4096, "out")], [engine(8192)])


def test_a_deployment_gets_time_to_replace_its_engines(warnings_of, monkeypatch):
    monkeypatch.setenv("VIGOR_PREPARED", "engine")
    overrides = "--engine.context_length=8192 --engine.memory_fraction=0.5"
    warnings = warnings_of(overrides, [engine(4096)], [engine(8192)])
    assert warnings.startswith("waiting for new engines") and "cannot apply" not in warnings


def test_a_gpu_that_torch_cannot_use_is_no_reason_to_train_on_the_cpu(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(ranks, "_DEVICES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(VigorError, match="LD_LIBRARY_PATH"), ranks.join_ranks(TrainerConfig()):
        pass
    with ranks.join_ranks(TrainerConfig(device="cpu")) as joined:
        assert joined.device.type == "cpu"
