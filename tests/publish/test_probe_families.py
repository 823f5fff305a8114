"""The probe and the check of a folder raise no false alarm on any kind of model. Plain transformers
and PEFT, which share none of the trainer's shortcuts, stand in for the engine, in bfloat16."""

import asyncio
import os
from pathlib import Path

import peft
import pytest
import torch

from tests.support.pushing import Pusher
from tools.gpu_check.families import FAMILIES, load_plain, plain_logprobs, save_family
from vigor_allocator.pool.engines.info import EngineInfo
from vigor_allocator.pool.reconcile.folder_check import check_folder
from vigor_allocator.pool.shared.state import Weights
from vigor_proto import Engine, Policy, VigorError
from vigor_trainer.publish.probe import mean_gap

# One of each design. VIGOR_ALL_FAMILIES=1 takes the rest too.
SAMPLE = ["gemma3-vlm", "glm4-moe", "gpt-oss", "olmo3", "qwen3.5"]


class PlainEngine:
    def __init__(self, kind="vllm"):
        self.engine = Engine(id="e", url="http://plain", state="ready", kind=kind)
        self.gaps = []

    def engines(self):
        return [self.engine]

    @torch.no_grad()
    def set_policy(self, update):
        self.path = update.path
        model = load_plain(Path(update.path), torch.bfloat16)
        if update.adapter:
            model = peft.PeftModel.from_pretrained(model, update.adapter).get_base_model()
        first, *rest = update.canary.token_ids
        logprobs = plain_logprobs(model, [first], rest).tolist()
        self.gaps.append(mean_gap(logprobs, update.canary.logprobs))
        engine = self.engine.model_copy(update={"canary_gap": self.gaps[-1]})
        return Policy(version=update.version, engines=[engine])


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize("family", FAMILIES if os.environ.get("VIGOR_ALL_FAMILIES") else SAMPLE)
def test_a_healthy_engine_follows_the_probe(tmp_path, family, lora):
    model, engine = save_family(family, tmp_path / "model", torch.bfloat16), PlainEngine()
    with Pusher(model, engine, tmp_path, lora=lora) as run:
        run.push(0)
    assert len(engine.gaps) == 2 and engine.gaps[1] < run.pushes.mean_tolerance
    info = EngineInfo("vllm", "m", str(model), (), 1024, None, 1)
    assert asyncio.run(check_folder(Weights(path=engine.path), info, None))


def test_adapters_on_experts_never_reach_sglang(tmp_path):
    model, engine = save_family("qwen3-moe", tmp_path / "model"), PlainEngine("sglang")
    refusal = pytest.raises(VigorError, match=r"SGLang.*trainer\.lora\.targets")
    with Pusher(model, engine, tmp_path, lora={"rank": 4}) as run, refusal:
        run.push(0)
    assert not engine.gaps
