"""What `setup` makes of a config, with the variables that Compose gives it, on pretended GPUs."""

import errno
import os
import tomllib
from pathlib import Path

import pytest
import tomli_w

from tests.support.deployment import compose, fake_gpus, launched, write_tiny_run
from tests.support.processes import ROOT
from vigor_cli.deploy.compose import prepare_compose
from vigor_cli.deploy.launch_files import LaunchFolder
from vigor_proto import VigorError
from vigor_trainer.config import load_config
from vigor_trainer.store.changes import changes_since
from vigor_verifier.sandbox import landlock

ALL = [str(index) for index in range(8)]


@pytest.fixture
def setup(tiny_model, tmp_path, monkeypatch):
    """Returns the engines' processes, and the trainer's config and GPUs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{fake_gpus(tmp_path, 8)}:{os.environ['PATH']}")

    def run(*variants, settings="", **variables):
        config = write_tiny_run(tmp_path, tiny_model, "run", steps=1)
        config.write_text(config.read_text() + settings)
        variables = {"VIGOR_CONFIG": str(config), "VIGOR_MODEL": str(tiny_model)} | variables
        prepare_compose(
            compose(*variants, **variables)["services"]["setup"]["environment"], tmp_path
        )
        if not (tmp_path / "trainer/launch.json").exists():
            return launched(tmp_path / "engine"), None, None
        (trainer,) = launched(tmp_path / "trainer")
        config = load_config(trainer["command"][2], trainer["command"][3:])
        gpus = trainer["env"]["CUDA_VISIBLE_DEVICES"].split(",")[: config.trainer.processes]
        return launched(tmp_path / "engine"), config, gpus

    return run


def gpus_of(engines):
    return [engine["env"]["CUDA_VISIBLE_DEVICES"] for engine in engines]


def command_of(service):
    return " ".join(launched(Path(service))[0]["command"])


@pytest.mark.parametrize(
    ("settings", "variables", "engines", "trainer"),
    [
        ("", {}, ALL, ALL),
        ("", {"VIGOR_GPUS": "2"}, ["0", "1"], ["0", "1"]),
        ("", {"VIGOR_GPU_IDS": "5,3"}, ["5", "3"], ["5", "3"]),
        ("", {"VIGOR_OVERRIDES": "--engine.colocate false"}, ALL[4:], ALL[:4]),
        ("engine.replicas = 6", {}, ALL[2:], ALL[:2]),
        ("trainer.processes = 2", {}, ALL[2:], ALL[:2]),
        ("trainer.max_staleness = 1", {}, ALL[4:], ALL[:4]),
        ('engine = {kind = "vllm", tensor_parallel = 4}', {}, ["0,1,2,3", "4,5,6,7"], ALL),
    ],
)
def test_the_gpus_are_replicas(setup, settings, variables, engines, trainer):
    processes, config, trainer_gpus = setup(settings=settings, **variables)
    assert (gpus_of(processes), trainer_gpus) == (engines, trainer)
    assert config.trainer.device == "cuda"
    assert config.engine.colocate == ("--enable-sleep-mode" in processes[0]["command"])
    assert config.engine.colocate == (trainer[0] in ",".join(engines))
    assert command_of("allocator").count("--engine http://engine:") == len(engines)


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/paper/*.toml")), ids=lambda f: f.stem)
def test_a_config_of_the_paper_gets_what_it_asks_for(setup, tiny_model, file):
    inputs = f"--model.name={tiny_model} --data.train=rows.jsonl --data.eval=null"
    engines, config, trainer_gpus = setup(VIGOR_CONFIG=str(file), VIGOR_OVERRIDES=inputs)
    assert gpus_of(engines) == trainer_gpus == ALL
    context = load_config(file).engine.context_length
    flags = f"--max-model-len {context} --tensor-parallel-size 1 --gpu-memory-utilization 0.6"
    assert flags in command_of("engine")
    assert config.engine.context_length == context


@pytest.mark.parametrize("variants", [(), ("sglang",)])
def test_the_services_get_the_configs_settings(setup, variants):
    Path("reward.py").touch()
    settings = """
        model.trust_remote_code = true
        trainer.lora.rank = 32
        engine = {dtype = "float16", args = ["--mine"], env = {NCCL_DEBUG = "INFO"}}
        verifier.workers = 3
        rewards.brief.function = "reward.py:brief"
        rewards.polite.rubric = "Is it polite?"
        allocator.lookahead = false
    """
    judge = {"VIGOR_JUDGE_URL": "http://judge/v1", "VIGOR_JUDGE_MODEL": "m"}
    engines, *_ = setup(*variants, "judge", settings=settings, VIGOR_ENGINE_ARGS="--more", **judge)
    for flags in ("--dtype float16", "--max-lora-rank 32", "--trust-remote-code --mine --more"):
        assert flags in command_of("engine")
    assert engines[0]["env"]["NCCL_DEBUG"] == "INFO"
    assert "--workers 3 --judge-url http://judge/v1 --judge-model m" in command_of("verifier")
    assert f"--plugin {Path.cwd()}/reward.py:brief" in command_of("verifier")
    assert "--no-lookahead" in command_of("allocator")


@pytest.mark.parametrize(
    ("settings", "variables", "remedy"),
    [
        ("engine.context_length = 9000", {"VIGOR_CONTEXT_LENGTH": "4096"}, "unset VIGOR_CONTEXT"),
        ('engine.kind = "sglang"', {}, "add -f deploy/compose/sglang.yml"),
        ('engine = {kind = "vllm", transport = "broadcast"}', {}, "broadcast.yml"),
        ('judge = {url = "http://judge/v1", model = "m"}', {}, "judge.yml"),
        ('engine.url = "http://mine:8000"', {}, "--engine.url=null"),
        ('verifier.url = "http://mine:8701"', {}, "--verifier.url=null"),
        ('allocator.url = "http://mine:8700"', {}, "--allocator.url=null"),
        ('engine.weights_dir = "/elsewhere"', {}, "--engine.weights_dir=null"),
        ('engine.args = ["--port=1"]', {}, "has --port"),
        ("engine.replicas = 8", {"VIGOR_GPUS": "4"}, "VIGOR_OVERRIDES"),
        ("", {"VIGOR_OVERRIDES": "--run.dir=/elsewhere"}, "under runs/"),
        ("", {"VIGOR_GPU_IDS": "7,8"}, "the GPUs are 0,1"),
        ("", {"VIGOR_GPUS": "2,3"}, "VIGOR_GPU_IDS takes a list"),
    ],
)
def test_what_cannot_be_followed_is_refused(setup, settings, variables, remedy):
    with pytest.raises(VigorError, match=remedy):
        setup(settings=settings, **variables)


@pytest.mark.parametrize(
    ("gpus", "driver", "cause"), [(8, "570.86.15", "need 580 or later"), (0, "580.1", "cpu.yml")]
)
def test_an_unfit_node_is_refused(setup, tmp_path, gpus, driver, cause):
    fake_gpus(tmp_path, gpus, driver)
    with pytest.raises(VigorError, match=cause):
        setup()


def test_a_kernel_without_landlock_is_refused_only_for_code(setup, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(landlock, "syscall", refuse)
    setup()
    Path("code.jsonl").write_text('{"prompt": "Write f.", "test_list": ["assert f() == 1"]}')
    with pytest.raises(VigorError, match=r"code tasks, but Landlock .* Linux 5\.13"):
        setup(VIGOR_OVERRIDES="--data.train=code.jsonl")


def test_the_secrets_and_the_pool_last_until_they_have_a_reason_to_change(setup):
    def allocator(**variables):
        setup(**variables)
        (process,) = launched(Path("allocator"))
        return process["env"], process["command"][process["command"].index("--namespace") + 1]

    secrets, pool = allocator()
    assert allocator() == (secrets, pool)
    with_fewer_gpus = allocator(VIGOR_GPUS="2")
    assert with_fewer_gpus[0] == secrets and with_fewer_gpus[1] != pool
    assert allocator(VIGOR_API_KEY="mine")[0] == secrets | {"VIGOR_API_KEY": "mine"}


def test_a_running_trainer_restarts_only_if_its_config_has_changed(setup, monkeypatch):
    setup()
    withdrawn = []
    monkeypatch.setattr(LaunchFolder, "is_running", lambda folder: True)
    monkeypatch.setattr(LaunchFolder, "withdraw", lambda folder: withdrawn.append(folder.path.name))
    setup(settings="# A comment.")
    assert withdrawn == []
    setup(settings="optimizer.lr = 0.5")
    assert withdrawn == ["trainer", "agents", "verifier"]


def test_a_variant_without_a_trainer_stops_the_last_one(setup):
    setup()
    assert setup("services")[1] is None


def test_a_run_of_the_first_release_resumes_from_its_own_config(setup, tiny_model):
    stored = tomllib.loads((ROOT / "tests/fixtures/run_format_1/config.toml").read_text())
    rows = str(Path("rows.jsonl").absolute())
    stored["model"]["name"], stored["run"]["dir"] = str(tiny_model), "runs/old"
    stored["data"], stored["verifier"]["plugins"] = {"train": rows}, []
    # What that release's Compose file added.
    stored["allocator"]["url"] = ["http://allocator:8700"]
    stored["engine"] |= {"colocate": True, "weights_dir": str(Path("weights").absolute())}
    Path("stored.toml").write_text(tomli_w.dumps(stored))
    engines, config, _ = setup(VIGOR_CONFIG="stored.toml", VIGOR_OVERRIDES="--engine.kind=null")
    assert (gpus_of(engines), config.engine.kind) == (["0"], "vllm")
    assert not any(change.alters_results for change in changes_since(stored, config))


def test_another_stack_gets_one_engine_that_can_sleep(setup):
    engines, *_ = setup("services", VIGOR_LORA_RANK="16")
    assert gpus_of(engines) == ["0"]
    assert "--gpu-memory-utilization 0.35" in command_of("engine")
    assert {"--enable-sleep-mode", "--enable-lora"} <= set(engines[0]["command"])
    assert "--namespace" not in command_of("allocator")


def test_without_engines_no_model_is_needed(setup):
    assert setup("own-engines")[0] == []
    assert "--engine" not in command_of("allocator")


def test_the_agents_service_runs_the_configs_agent_or_nothing(setup, tiny_model):
    setup(settings='agent.tools = ["python"]')
    urls = "--allocator http://allocator:8700 --verifier http://verifier:8701"
    assert f"--model {tiny_model} --name agent --tool python {urls}" in command_of("agents")
    assert "agent" in launched(Path("trainer"))[0]["env"]["VIGOR_PREPARED"].split(",")
    setup()
    assert launched(Path("agents")) == []
