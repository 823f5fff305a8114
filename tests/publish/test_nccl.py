"""The doctor's comparison of NCCL versions, and its reading of the library that torch loads."""

import re

import pytest

from tests.support.pools import Replica
from tests.support.real_engines import ENVIRONMENTS
from tests.support.simulated_engine import SimulatedEngine
from vigor_proto import Engine, VigorError
from vigor_trainer.config import Config
from vigor_trainer.publish import nccl


def configured(**engine):
    return Config.model_validate({"model": {"name": "m"}, "data": {"train": "t"}, "engine": engine})


async def test_the_trainers_version_is_compared_with_each_engines(monkeypatch):
    async with SimulatedEngine() as a, SimulatedEngine("sglang") as b, Replica(a, b) as allocator:
        await allocator.sees("ready", a, b)
        listed = (await allocator.http.get("/v1/engines")).json()["engines"]
    vllm, sglang = engines = [Engine(**each) for each in listed]
    by_url = configured(url=[a.url, b.url])
    monkeypatch.setattr(nccl, "loaded_version", lambda _: "2.30.7")
    with pytest.raises(VigorError, match=f"has NCCL 2.30.7, and the engine {vllm.url} has 2.29.7"):
        nccl.compare_versions(by_url, engines)
    monkeypatch.setattr(nccl, "loaded_version", lambda x: "2.30.7" if x == "theirs" else "2.29.7")
    assert f"{sglang.url} does not report" in nccl.compare_versions(by_url, engines)
    with pytest.raises(VigorError, match=r"has NCCL 2.29.7, and the engine .* has 2.30.7"):
        nccl.compare_versions(configured(kind="sglang", python="theirs"), [sglang])


def test_the_version_is_that_of_the_installed_library():
    assert nccl.loaded_version("/no/such/python") is None
    packages = list(ENVIRONMENTS.glob("sglang/lib/*/site-packages/nvidia_nccl_*.dist-info"))
    # CI installs it while these tests run, and the stamp is written last.
    if not (packages and (ENVIRONMENTS / "sglang/stamp").exists()):
        pytest.skip("needs the environment that `make test-engines` installs for SGLang")
    installed = re.search(r"-([\d.]+)\.dist-info", packages[0].name)[1]
    assert nccl.loaded_version(str(ENVIRONMENTS / "sglang/bin/python")) == installed
