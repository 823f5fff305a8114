"""A run's config as Compose runs it: the file, with what it leaves open filled in."""

import functools
import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vigor_cli.deploy.launch_files import ALLOCATOR_PORT, check_deployable
from vigor_proto import VigorError
from vigor_trainer.config import Config, load_config

# Variables that stand for a key of the config.
_KEYS = {
    "VIGOR_CONTEXT_LENGTH": "engine.context_length",
    "VIGOR_ENGINE_MEMORY": "engine.memory_fraction",
    "VIGOR_NAMESPACE": "allocator.namespace",
    "VIGOR_JUDGE_URL": "judge.url",
    "VIGOR_JUDGE_MODEL": "judge.model",
}
_KEYS_WITHOUT_A_RUN = {"VIGOR_MODEL": "model.name", "VIGOR_LORA_RANK": "trainer.lora.rank"}
_FILES = {
    "vllm": "leave out sglang.yml and cpu.yml",
    "sglang": "add -f deploy/compose/sglang.yml",
    "builtin": "add -f deploy/compose/cpu.yml",
}
_ALLOCATOR = f"http://allocator:{ALLOCATOR_PORT}"
# The engines may still be compiling when the trainer starts.
_DEFAULTS = {"run.wait_s": 3600, "logging.metrics_host": "0.0.0.0", "logging.metrics_port": 8703}


@dataclass(frozen=True)
class ComposeConfig:
    config: Config
    path: str
    overrides: list[str]
    """What makes `config` of the file at `path`."""


def compose_config(variables: Mapping[str, str], gpus: int, has_run: bool) -> ComposeConfig:
    """`variables` are those of the `setup` service, without the empty ones."""
    path = variables["VIGOR_CONFIG"] if has_run else os.devnull
    overrides = _words(variables, "VIGOR_OVERRIDES")
    if not has_run:
        overrides += ["--model.name=none", "--data.train=none"]
        overrides += _as_overrides(variables, _KEYS_WITHOUT_A_RUN)
    # The verifier's URL lets a file load whose rubric is for the judge of the variables.
    given = load_config(path, [*overrides, "--verifier.url=http://verifier"])

    kind = variables["VIGOR_ENGINE_KIND"]
    _require(given, "engine.kind", kind, _FILES[given.engine.kind])
    _require(given, "engine.weights_dir", Path("weights").absolute(), "remove it")
    _require(given, "allocator.url", [_ALLOCATOR], "remove it")
    filled: dict[str, Any] = {"engine.kind": kind, "engine.weights_dir": "weights"}
    if not given.allocator.url:
        filled["allocator.url"] = _ALLOCATOR
    filled |= {key: value for key, value in _DEFAULTS.items() if not _is_set(given, key)}
    if gpus:
        filled |= gpu_layout(given, gpus) if has_run else _all_replicas(given, gpus)
    if extra := _words(variables, "VIGOR_ENGINE_ARGS"):
        is_overridden = any(word.startswith("--engine.args") for word in overrides)
        filled["engine.args"] = extra if is_overridden else [*given.engine.args, *extra]
    overrides += [f"--{key}={json.dumps(value)}" for key, value in filled.items()]
    overrides += _as_overrides(variables, _KEYS)
    config = load_config(path, overrides)

    check_deployable(config, "VIGOR_OVERRIDES")
    for name, key in _KEYS.items():
        _require(given, key, _value(config, key), f"unset {name}")
    _check_variants(config, variables)
    if has_run and not config.run.dir.is_relative_to(Path("runs").absolute()):
        raise VigorError(
            f"run.dir is {config.run.dir}, which would be lost with the container; "
            "choose a folder under runs/, which is a volume"
        )
    return ComposeConfig(config, path, overrides)


def gpu_layout(given: Config, gpus: int) -> dict[str, Any]:
    """Uses every GPU. Engines and trainer share them, unless the config asks for a split."""
    engine, width = given.engine, given.engine.tensor_parallel
    replicas = engine.replicas if _is_set(given, "engine.replicas") or engine.gpus else 0
    ranks = given.trainer.processes if _is_set(given, "trainer.processes") else 0
    if _is_set(given, "engine.colocate"):
        shares = engine.colocate
    else:
        fits_apart = (replicas or 1) * width + (ranks or 1) <= gpus
        overlaps = given.trainer.max_staleness or engine.transport == "broadcast"
        shares = not (fits_apart and (replicas or ranks or overlaps))
    if shares:
        replicas, ranks = replicas or gpus // width, ranks or gpus
    else:
        replicas = replicas or max(1, (gpus - ranks if ranks else gpus // 2) // width)
        ranks = ranks or gpus - replicas * width
    layout: dict[str, Any] = {
        "engine.colocate": shares,
        "engine.replicas": max(1, replicas),
        "trainer.processes": max(1, ranks),
    }
    return layout if given.trainer.device == "cpu" else layout | {"trainer.device": "cuda"}


def _all_replicas(given: Config, gpus: int) -> dict[str, Any]:
    """The other RL stack may train on the same GPUs, so the engines must be able to sleep."""
    layout = {
        "engine.replicas": max(1, gpus // given.engine.tensor_parallel),
        "engine.colocate": True,
    }
    return {key: value for key, value in layout.items() if not _is_set(given, key)}


def _check_variants(config: Config, variables: Mapping[str, str]) -> None:
    is_broadcast = config.engine.transport == "broadcast" and not config.trainer.lora
    if is_broadcast and "VIGOR_CAN_BROADCAST" not in variables:
        raise VigorError(
            'engine.transport = "broadcast" needs a trainer with the engines\' NCCL, on their '
            "network; add -f deploy/compose/broadcast.yml"
        )
    if config.judge.url and "VIGOR_CAN_REACH_JUDGE" not in variables:
        raise VigorError(
            "the verifier has no route out to the judge; add -f deploy/compose/judge.yml"
        )


def _require(given: Config, key: str, value: Any, remedy: str) -> None:
    if _is_set(given, key) and _value(given, key) not in (None, [], value):
        raise VigorError(
            f"the config has {key} = {_value(given, key)}, but this deployment has {value}; "
            f"{remedy}, or add --{key}=null to VIGOR_OVERRIDES"
        )


def _is_set(config: Config, key: str) -> bool:
    section, name = key.split(".")
    return name in getattr(config, section).model_fields_set


def _value(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def _as_overrides(variables: Mapping[str, str], keys: Mapping[str, str]) -> list[str]:
    return [f"--{key}={variables[name]}" for name, key in keys.items() if name in variables]


def _words(variables: Mapping[str, str], name: str) -> list[str]:
    try:
        return shlex.split(variables.get(name, ""))
    except ValueError as error:
        raise VigorError(f"{name} cannot be split into words: {error}") from None
