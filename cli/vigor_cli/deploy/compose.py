"""Compose's `setup` service. It checks the node, and writes the secrets and every launch file.

It runs at each `docker compose up`, while the containers of the last one may still be running.
"""

import dataclasses
import hashlib
import itertools
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from vigor_cli.deploy.compose_config import ComposeConfig, compose_config
from vigor_cli.deploy.launch_files import (
    ALLOCATOR_PORT,
    TRAINER_STOP_S,
    VERIFIER_PORT,
    LaunchFolder,
)
from vigor_cli.fetching import fetch_model
from vigor_cli.stack import launches
from vigor_cli.stack.gpus import Placement, check_driver, place, visible_gpus
from vigor_cli.stack.scripts.launcher import ProcessSpec
from vigor_proto import VigorError
from vigor_trainer.config import Config
from vigor_trainer.config.agent import PYTHON_TOOL
from vigor_trainer.data.reading import SourceReader
from vigor_trainer.engine_checks import PREPARED
from vigor_trainer.inputs import check_inputs
from vigor_trainer.rewards import reading_config

# In the order in which they stop: the trainer saves while the others still serve it.
_SERVICES = ("trainer", "agents", "allocator", "verifier", "engine")
_ROWS_SEARCHED_FOR_CODE = 1000
_VERIFIER = f"http://verifier:{VERIFIER_PORT}"

Specs = dict[str, list[ProcessSpec]]


def prepare_compose(environment: Mapping[str, str], out: Path) -> None:
    variables = {name: value for name, value in environment.items() if value}
    has_run, has_engines = "VIGOR_NO_TRAINER" not in variables, "VIGOR_NO_ENGINE" not in variables
    needs_gpus = has_engines and variables["VIGOR_ENGINE_KIND"] != "builtin"
    gpus = _chosen_gpus(variables) if needs_gpus else []
    run = compose_config(variables, len(gpus), has_run)
    config, placement = run.config, _placement(run.config, gpus, has_run)
    if has_run:
        check_inputs(config, read_data=False)
        _check_sandbox(config)

    folders = {name: LaunchFolder(out / name) for name in (*_SERVICES, "redis")}
    key = variables.get("VIGOR_API_KEY") or _kept_secret(folders["allocator"], "generated-key")
    specs: Specs = {"engine": []}
    if has_engines:
        model = fetch_model(config.model.name)
        specs["engine"] = folders["engine"].engine_specs(config, model, placement.engines)
        print(_describe(config, placement, has_run))
    specs["verifier"] = [
        folders["verifier"].spec_of(launches.verifier_launch(config, VERIFIER_PORT))
    ]
    if has_run:
        specs["agents"] = folders["agents"].agents_specs(
            config, model, config.allocator.url, [_VERIFIER]
        )
        specs["trainer"] = [_trainer_spec(run, placement)]
        engines_are_new = not folders["engine"].holds(_with_key(specs["engine"], key))
        config = _with_namespace_of_engines(config, folders["allocator"], engines_are_new)
    specs["allocator"] = [_allocator_spec(config, specs["engine"], folders)]
    _replace({name: _with_key(each, key) for name, each in specs.items()}, folders)
    folders["allocator"].write_text("api-key", key)


def _chosen_gpus(variables: Mapping[str, str]) -> list[str]:
    if not (visible := visible_gpus()):
        raise VigorError(
            "no GPU is visible in the container; install NVIDIA's container toolkit, or add "
            "-f deploy/compose/cpu.yml"
        )
    check_driver()
    if ids := variables.get("VIGOR_GPU_IDS"):
        chosen = list(dict.fromkeys(ids.replace(",", " ").split()))
        if not chosen or not set(chosen) <= set(visible):
            raise VigorError(f"VIGOR_GPU_IDS is {ids}, but the GPUs are {','.join(visible)}")
        return chosen
    if (count := variables.get("VIGOR_GPUS", "all")) == "all":
        return visible
    if not (count.isdecimal() and 1 <= int(count) <= len(visible)):
        raise VigorError(
            f"VIGOR_GPUS is {count}, but it is a count, and this node has {len(visible)}; "
            "VIGOR_GPU_IDS takes a list"
        )
    return visible[: int(count)]


def _placement(config: Config, gpus: list[str], has_run: bool) -> Placement:
    try:
        return place(config.engine, config.trainer.processes if has_run else 0, gpus)
    except VigorError as error:
        raise VigorError(
            f"{error}; VIGOR_OVERRIDES can change --engine.replicas and --trainer.processes"
        ) from None


def _check_sandbox(config: Config) -> None:
    """This container has the verifier's kernel."""
    from vigor_verifier.sandbox import landlock
    from vigor_verifier.sandbox.protocol import SandboxError

    try:
        os.close(landlock.build_ruleset(os.devnull, native_paths=()))
    except SandboxError as error:
        if config.agent and PYTHON_TOOL in config.agent.tools:
            raise VigorError(f"agent.tools has the python tool, but {error}") from None
        for source in config.data.train_sources:
            reader = SourceReader(source.path, reading_config(config, source.config))
            rows = itertools.islice(reader.problems(), _ROWS_SEARCHED_FOR_CODE)
            if any(problem and problem.task.type == "code" for _, _, problem in rows):
                raise VigorError(f"the data has code tasks, but {error}") from None


def _kept_secret(folder: LaunchFolder, name: str) -> str:
    if not folder.read_text(name):
        folder.write_text(name, secrets.token_hex(24))
    return folder.read_text(name)


def _with_key(specs: list[ProcessSpec], key: str) -> list[ProcessSpec]:
    return [dataclasses.replace(spec, env={"VIGOR_API_KEY": key} | spec.env) for spec in specs]


def _with_namespace_of_engines(config: Config, folder: LaunchFolder, are_new: bool) -> Config:
    """New engines get a new pool. The old one's records would tell the trainer they are up."""
    if are_new or not folder.read_text("pool"):
        folder.write_text("pool", secrets.token_hex(4))
    config = config.model_copy(deep=True)
    config.allocator.namespace = f"{config.allocator.namespace or 'run'}.{folder.read_text('pool')}"
    return config


def _allocator_spec(
    config: Config, engines: list[ProcessSpec], folders: Mapping[str, LaunchFolder]
) -> ProcessSpec:
    password = _kept_secret(folders["redis"], "password")
    folders["redis"].write_text("redis.conf", f"requirepass {password}\n")
    redis = config.allocator.redis or f"redis://:{password}@redis:6379/0"
    launch = launches.allocator_launch(
        config.allocator.model_copy(update={"redis": redis}),
        ALLOCATOR_PORT,
        [f"http://engine:{engine.port}" for engine in engines],
        [_VERIFIER],
    )
    return folders["allocator"].spec_of(launch)


def _trainer_spec(run: ComposeConfig, placement: Placement) -> ProcessSpec:
    env = {PREPARED: "allocator,verifier,judge,engine,agent"}
    env |= launches.gpu_variables(placement.trainer)
    digest = hashlib.sha256(run.config.model_dump_json().encode()).hexdigest()
    command = ["vigor", "train", run.path, *run.overrides]
    return ProcessSpec(command, env, stop_s=TRAINER_STOP_S, config_digest=digest)


def _replace(specs: Specs, folders: Mapping[str, LaunchFolder]) -> None:
    """Restarts the services whose launch has changed. No new one starts beside an old one."""
    outdated = {name for name, each in specs.items() if not folders[name].holds(each)}
    if "trainer" not in specs:
        # Compose leaves an earlier variant's trainer running, and it would take the new pool.
        folders["trainer"].withdraw()
        folders["agents"].withdraw()
    elif outdated or not folders["trainer"].is_running():
        # The files of the reward functions and the agent may have changed too.
        outdated |= {"trainer", "verifier", "agents"}
    in_order = [name for name in _SERVICES if name in outdated]
    for name in in_order:
        folders[name].withdraw()
    for name in reversed(in_order):
        folders[name].write(specs[name])


def _describe(config: Config, placement: Placement, has_run: bool) -> str:
    def on(gpus: list[str]) -> str:
        return f"GPU {','.join(gpus)}" if gpus else "the CPU"

    engines = on([gpu for gpus in placement.engines for gpu in gpus])
    trainer = f"; the trainer on {on(placement.trainer[: config.trainer.processes])}"
    return f"{config.engine.replicas} x {config.engine.kind} on {engines}{trainer * has_run}"
