"""How well the probe and the canary tell faulty loads from rounding, on a real model in bfloat16.

`--engine vllm` or `sglang` needs `make test-engines` to have installed it, and must be run through
tests/support/on_loopback.sh.
"""

import argparse
import contextlib
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support.faulty_loads import FaultyLoads
from tests.support.processes import vigor_server, wait_until
from tests.support.pushing import Pusher
from tests.support.real_engines import real_engine
from vigor_client import Client
from vigor_proto import Policy, VigorError
from vigor_trainer.config.learning import LoraConfig
from vigor_trainer.publish.canary import canary_tokens
from vigor_trainer.publish.probe import mean_gap, probing

# From none, and sizes that 16 bits barely hold, to the usual learning rates.
STEP_SIZES = (1e-6, 0, 1e-5, 1e-9, 1e-6, 1e-8, 1e-7, 1e-11)
METHODS: dict[str, Any] = {"full": None, "lora": {"rank": 16}}


class RecordingClient(Client):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.gaps: dict[bool, list[float]] = defaultdict(list)
        """Of probes, and of true weights."""
        self.required_changes = 0

    def set_policy(self, update: Any) -> Policy:
        policy = super().set_policy(update)
        self.gaps[update.probe].append(policy.engines[0].canary_gap or 0)
        self.required_changes += update.canary.must_change
        return policy


@contextlib.contextmanager
def allocator_over(url: str) -> Iterator[RecordingClient]:
    with (
        vigor_server("allocator", "--engine", url, ready_path=None) as allocator,
        RecordingClient(allocator.url) as client,
    ):
        wait_until(lambda: client.engines()[0].workers, "the engine")
        yield client


def healthy(model: Path, url: str, folder: Path, method: str, pushes: int) -> None:
    alarms, seconds = [], []
    with allocator_over(url) as client, Pusher(model, client, folder, lora=METHODS[method]) as run:
        for version in range(pushes):
            began = time.process_time()
            try:
                run.push(version)
            except VigorError as error:
                alarms.append(str(error))
            seconds.append(time.process_time() - began)
            run.nudge(STEP_SIZES[version % len(STEP_SIZES)])
    gaps = client.gaps[False]
    print(
        f"{method}: {len(alarms)} alarms in {pushes} pushes, of which {client.required_changes} "
        f"had to change the scores. Gaps {min(gaps):.3f} to {max(gaps):.3f}, and "
        f"{client.gaps[True][0]:.3f} on the probe. Trainer's CPU time: {seconds[0]:.1f} s with "
        f"the probe, then {statistics.median(seconds[1:] or [0]):.1f} s",
        *alarms[:1],
        flush=True,
    )


def faulty(model: Path, url: str, folder: Path, method: str) -> None:
    """Through a proxy, on the real engine."""
    skipped = "model.layers.20.self_attn.k_proj.weight"
    with FaultyLoads(url).serving() as proxy, allocator_over(proxy.url) as client:
        proxy.drops = "k_proj"
        if method == "full":
            proxy.keeps = {skipped: load_file(model / "model.safetensors")[skipped]}
        with Pusher(model, client, folder, lora=METHODS[method]) as run:
            print(f"{method}, skipping {skipped if proxy.keeps else 'k_proj'}: {verdict(run, 0)}")
            print(f"  its gap on the true weights was {client.gaps[False][-1]:.3f}")
            proxy.keeps, proxy.drops = {}, None
            run.push(1)
            proxy.ignores = True
            run.nudge(1e-6)
            print(f"{method}, ignoring a step of 1e-6: {verdict(run, 2)}", flush=True)


def verdict(run: Pusher, version: int) -> str:
    try:
        run.push(version)
    except VigorError as error:
        return f"caught: {str(error)[:220]}"
    return "MISSED"


@torch.no_grad()
def each_tensor(model: Path, url: str, folder: Path, method: str) -> None:
    """The trainer stands in for the faulty engine, which saves a load for each tensor."""
    lora = METHODS[method]
    with allocator_over(url) as client, Pusher(model, client, folder, lora=lora) as run:
        run.push(0)
        tokens = canary_tokens(AutoTokenizer.from_pretrained(model), client.engines())
        learner = run.learner
        weights = dict(learner.model.named_parameters())
        true = {n: w.clone() for n, w in weights.items() if not lora or ".lora_B." in n}
        parts = defaultdict(list)
        for name in true:
            parts[name.split(".")[-4] if lora else name].append(name)
        with probing(learner, tokens, base=not lora, adapter=bool(lora)) as probe:
            gaps = {}
            for part, names in parts.items():
                altered = {name: weights[name].clone() for name in names}
                for name in names:
                    weights[name].copy_(true[name])
                gaps[part] = mean_gap(probe.canary.logprobs, learner.logprobs(tokens))
                for name in names:
                    weights[name].copy_(altered[name])
    bound = probe.bound(client.gaps[False][0])
    missed = [part for part, gap in gaps.items() if gap <= bound]
    print(
        f"{method}: {len(gaps) - len(missed)} of {len(gaps)} "
        f"{'kinds of layer' if lora else 'tensors'} are past the bound of {bound:.3f} when skipped "
        f"alone; least gap {min(gaps.values()):.3f}, median {statistics.median(gaps.values()):.2f}",
        *missed,
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", choices=["builtin", "vllm", "sglang"], default="builtin")
    parser.add_argument("--pushes", type=int, default=100)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parts = ["healthy", "faulty", "each_tensor"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    model = Path(snapshot_download(options.model, allow_patterns=["*.json", "model.safetensors"]))
    if options.engine == "builtin":
        server = vigor_server("engine", "--model", model, "--dtype", "bfloat16")
    elif [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run it through tests/support/on_loopback.sh, which isolates the server")
    else:
        settings = {"dtype": "bfloat16", "context_length": 1024}
        server = real_engine(options.engine, model, LoraConfig(), **settings)
    with server, tempfile.TemporaryDirectory() as scratch:
        for method in options.methods:
            arguments = (model, server.url, Path(scratch), method)
            if "healthy" in options.parts:
                healthy(*arguments, options.pushes)
            if "faulty" in options.parts and options.engine != "sglang":
                faulty(*arguments)
            if "each_tensor" in options.parts:
                each_tensor(*arguments)


if __name__ == "__main__":
    main()
