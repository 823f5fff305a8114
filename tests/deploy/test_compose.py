import pytest

from tests.support.deployment import compose
from tests.support.processes import ROOT

CORE = {"setup", "redis", "verifier", "allocator"}
FULL = CORE | {"engine", "agents", "trainer"}
VARIANTS = {
    (): FULL,
    ("sglang",): FULL,
    ("cpu",): FULL,
    ("services",): FULL - {"trainer", "agents"},
    ("sglang", "services"): FULL - {"trainer", "agents"},
    ("cpu", "services"): FULL - {"trainer", "agents"},
    ("broadcast",): FULL,
    ("judge",): FULL,
    ("own-engines",): CORE,
    ("monitoring",): FULL | {"prometheus", "grafana"},
    ("own-engines", "monitoring"): CORE | {"prometheus", "grafana"},
}


def test_every_variant_is_listed():
    assert {file.stem for file in (ROOT / "deploy/compose").iterdir()} == set(sum(VARIANTS, ()))


@pytest.mark.parametrize("variants", VARIANTS, ids="+".join)
def test_a_variant_is_whole_and_closed(variants):
    project = compose(*variants)
    services = project["services"]
    assert services.keys() == VARIANTS[variants]
    for name, service in services.items():
        assert "restart" in service
        assert "healthcheck" in service or name in ("setup", "trainer")
        published = [port["host_ip"] for port in service.get("ports", [])]
        assert published == (["127.0.0.1"] if name in ("allocator", "grafana") else [])
        if "build" in service:
            assert (ROOT / service["build"]["dockerfile"]).exists()
        else:
            assert any(character.isdigit() for character in service["image"].partition(":")[2])
        if name in FULL - {"redis"}:
            assert service["cap_drop"] == ["ALL"]
        # A service sees no secret but its own.
        launch_files = {v["source"] for v in service.get("volumes", []) if "/launch" in v["target"]}
        assert name == "setup" or launch_files <= {f"launch-{name}"}
    verifier = services["verifier"]
    assert verifier["read_only"]
    networks = verifier["networks"].keys() - set(variants)
    assert all(project["networks"][network]["internal"] for network in networks)


def test_the_trainer_has_time_to_save():
    assert compose()["services"]["trainer"]["stop_grace_period"] == "10m0s"


def test_the_cpu_variant_asks_for_no_gpu():
    assert not any(service.get("deploy") for service in compose("cpu")["services"].values())


def test_only_a_judge_gives_the_verifier_a_route_out():
    project = compose("judge", VIGOR_JUDGE_API_KEY="secret")
    verifier = project["services"]["verifier"]
    assert verifier["networks"].keys() == {"grading", "judge"}
    assert not project["networks"]["judge"].get("internal")
    assert verifier["environment"]["VIGOR_JUDGE_API_KEY"] == "secret"


@pytest.mark.parametrize("variants", [("broadcast",), ("sglang", "broadcast")], ids="+".join)
def test_a_broadcasting_trainer_is_built_from_the_engines_image_and_reaches_it(variants):
    services = compose(*variants)["services"]
    trainer, engine = services["trainer"], services["engine"]
    assert (trainer["build"]["target"], trainer["pull_policy"]) == ("broadcast", "build")
    assert trainer["build"]["args"]["ENGINE_IMAGE"] == engine["image"]
    assert trainer["networks"].keys() > engine["networks"].keys()


def test_a_setup_without_torch_does_not_become_the_image_of_the_usual_one():
    usual, slim = (compose(*variants)["services"]["setup"] for variants in ((), ("own-engines",)))
    assert slim["image"] != usual.get("image", "vigor-setup")
    assert slim["pull_policy"] == "never"


def test_docker_does_not_create_the_folder_of_another_stacks_weights():
    for name in ("engine", "allocator"):
        volumes = compose("services")["services"][name]["volumes"]
        (weights,) = [each for each in volumes if each["target"] == "/tmp/vigor-weights"]
        assert not weights["bind"].get("create_host_path")
