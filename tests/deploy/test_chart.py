"""The chart against helm itself, and against a real API server with Pod Security admission."""

import base64
import json
import subprocess

import pytest
import yaml

from tests.support.deployment import CHART, chart, pods, run_tool, tool
from tests.support.processes import ROOT, Server, free_port, wait_until

PAPER = f"--set-file=trainer.config={ROOT}/configs/paper/qwen3-8b-livecodebench.toml"
SPLIT = "trainer.args={--engine.colocate=false}"
AGENT = "--set=trainer.args={--agent.tools=python}"
VALUES = {
    "defaults": [],
    "sglang-on-four-nodes": ["--set=engine.kind=sglang,trainer.nodes=4,trainer.gpus=8"],
    "services-only": ["--set=trainer.enabled=false,engine.replicas=0,networkPolicy.monitors=null"],
    "own-parts": [
        "--set=redis.bundled=false,secret.existing=mine,sharedVolume.existingClaim=mine",
        "--set=verifier.runtimeClassName=gvisor,image.prefix=team/,image.pullSecrets={pull}",
        "--set=engine.scheduling.nodeSelector.gpu=h100,engine.args={--dtype=bfloat16}",
        "--set=engine.runtimeClassName=gvisor,trainer.runtimeClassName=gvisor",
    ],
    "agent": [AGENT, "--set=agents.runtimeClassName=gvisor,agents.image=mine:1"],
    "judge-and-sentinel": [
        "--set=verifier.judge.url=https://judge/v1,verifier.judge.model=m,secret.judgeApiKey=key",
        "--set=redis.externalUrl=redis+sentinel://first:26379/main",
    ],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs `kubectl` or `helm` against an API server. Nothing schedules the pods."""
    folder = tmp_path_factory.mktemp("cluster")
    key, tokens, kubeconfig = folder / "key.pem", folder / "tokens.csv", folder / "kubeconfig"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, timeout=120)
    tokens.write_text("test-token,admin,1,system:masters\n")
    store_port, port = free_port(), free_port()
    store = f"http://127.0.0.1:{store_port}"
    etcd = [tool("etcd"), f"--data-dir={folder}/etcd", "--unsafe-no-fsync"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    api = [
        tool("kube-apiserver"),
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        f"--secure-port={port}",
        f"--token-auth-file={tokens}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-account-issuer=https://localhost",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",
    ]
    server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": "test-token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig.write_text(json.dumps(config))
    kubeconfig.chmod(0o600)

    def call(program, *arguments, **options):
        env = {"HOME": str(folder), "KUBECONFIG": str(kubeconfig)}
        return run_tool(program, *arguments, env=env, **options)

    with Server(etcd, store_port, ready_path=None), Server(api, port, ready_path=None):
        wait_until(
            lambda: call("kubectl", "get", "--raw=/readyz", check=False).returncode == 0,
            "the API server",
            pause=1,
        )
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runsc"}
        call(
            "kubectl", "create", "-f-", input=json.dumps(runtime | {"metadata": {"name": "gvisor"}})
        )
        yield call


def restricted_namespace(cluster, name):
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace = {
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": name, "labels": labels},
    }
    cluster("kubectl", "create", "-f-", input=json.dumps(namespace))
    return f"--namespace={name}"


def create_pod(cluster, namespace, spec, **options):
    if spec["containers"][0]["name"] == "redis":
        # A StatefulSet's controller adds this from the claim template.
        spec["volumes"] = [{"name": "journal", "emptyDir": {}}]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "pod-"}, "spec": spec}
    return cluster("kubectl", "create", namespace, "-f-", input=json.dumps(pod), **options)


@pytest.mark.parametrize("name", VALUES)
def test_a_restricted_namespace_admits_the_release_and_its_pods(cluster, name):
    run_tool("helm", "lint", "--strict", CHART, *VALUES[name])
    namespace, objects = restricted_namespace(cluster, name), chart(*VALUES[name])
    strictly = ["--validate=strict", "--warnings-as-errors"]
    cluster("kubectl", "create", namespace, *strictly, "-f-", input=yaml.safe_dump_all(objects))
    for spec in pods(objects).values():
        assert spec["enableServiceLinks"] is False
        create_pod(cluster, namespace, spec)


def test_admission_is_on(cluster):
    engine = pods(chart("--set=engine.runAsRoot=true"))["engine"]
    refused = create_pod(cluster, restricted_namespace(cluster, "root"), engine, check=False)
    assert "violates PodSecurity" in refused.stderr


def test_an_upgrade_keeps_the_key_and_replaces_the_job(cluster):
    namespace = restricted_namespace(cluster, "upgrade")

    def upgrade(*flags):
        cluster("helm", "upgrade", "--install", "demo", CHART, namespace, *flags)
        secret = cluster("kubectl", "get", namespace, "secret/demo-secret", "-ojsonpath={.data}")
        return json.loads(secret.stdout), cluster(
            "kubectl", "get", namespace, "jobs", "-oname"
        ).stdout.split()

    first_secret, (first_job,) = upgrade()
    assert upgrade("--set=engine.replicas=3") == (first_secret, [first_job])
    second_secret, (second_job,) = upgrade("--set=trainer.nodes=2")
    assert second_secret == first_secret
    assert second_job != first_job
    assert len(base64.b64decode(first_secret["api-key"])) == 32


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("engine.replcias=3", "replcias"),
        ("engine.kind=tgi", "kind"),
        ("redis.bundled=false", "externalUrl"),
        ("trainer.config=[run]", "[model] name"),
    ],
)
def test_wrong_values_are_refused(setting, cause):
    assert cause in run_tool("helm", "template", CHART, f"--set={setting}", check=False).stderr


def test_the_service_monitor_selects_the_services_with_metrics():
    objects = chart("--set=serviceMonitor.enabled=true,serviceMonitor.labels.release=mine")
    (monitor,) = [each for each in objects if each["kind"] == "ServiceMonitor"]
    assert monitor["metadata"]["labels"]["release"] == "mine"
    scraped = {
        service["metadata"]["name"]
        for service in objects
        if service["kind"] == "Service"
        and monitor["spec"]["selector"]["matchLabels"].items()
        <= service["metadata"]["labels"].items()
        and service["spec"]["ports"][0]["name"] == monitor["spec"]["endpoints"][0]["port"]
    }
    assert scraped == {"demo-allocator", "demo-verifier", "demo-trainer"}


def test_both_the_pod_and_torchrun_give_the_trainer_time_to_save():
    pod = pods(chart("--set=trainer.stopGraceSeconds=1200"))["trainer"]
    assert pod["terminationGracePeriodSeconds"] == 1200
    assert {"name": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "value": "1200"} in pod["containers"][0][
        "env"
    ]


def gpus_of(pod):
    return pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]


def test_the_config_sizes_the_engines_and_the_trainer():
    split = "--engine.colocate=false,--engine.replicas,2,--engine.tensor-parallel=2"
    objects = chart(PAPER, f"--set-string=trainer.args={{{split},--trainer.processes=4}}")
    (engines,) = [each for each in objects if "strategy" in each.get("spec", {})]
    assert (engines["spec"]["replicas"], gpus_of(pods(objects)["engine"])) == (2, 2)
    assert gpus_of(pods(objects)["trainer"]) == 4
    assert "--trainer.device=cuda" in pods(objects)["trainer"]["containers"][0]["args"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("trainer.nodes=1", "pods cannot share GPUs"),
        (f"{SPLIT},engine.contextLength=4096", "context_length = 10240, but the chart's"),
        (f"{SPLIT},engine.kind=sglang", "engine.kind = vllm"),
        (f"{SPLIT},trainer.gpus=4", "trainer.processes = 8"),
        (f"{SPLIT},trainer.nodes=3", "spread evenly"),
        ("trainer.args={--engine.colocate=false,--engine.transport=broadcast}", "trainer.image"),
        ("trainer.args={--verifier.url=http://mine}", "--verifier.url=null"),
    ],
)
def test_a_config_that_the_chart_would_not_follow_is_refused(values, cause):
    assert (
        cause in run_tool("helm", "template", CHART, PAPER, f"--set={values}", check=False).stderr
    )


@pytest.mark.parametrize("part", ["allocator", "verifier", "agents", "engine", "trainer"])
def test_a_part_takes_variables_and_volumes(part):
    variable, mount = (
        {"name": "NCCL_DEBUG", "value": "INFO"},
        {"name": "mine", "mountPath": "/mine"},
    )
    values = {
        "env": [variable],
        "volumes": [{"name": "mine", "emptyDir": {}}],
        "volumeMounts": [mount],
    }
    pod = pods(chart(AGENT, f"--set-json={part}={json.dumps(values)}"))[part]
    assert values["volumes"][0] in pod["volumes"]
    for container in pod["containers"] + pod.get("initContainers", []):
        assert variable in container["env"]
        assert mount in container["volumeMounts"]


def test_the_verifier_reaches_only_its_judge():
    def egress(*flags):
        policies = [each for each in chart(*flags) if each["kind"] == "NetworkPolicy"]
        (policy,) = [each["spec"] for each in policies if "Egress" in each["spec"]["policyTypes"]]
        return {port["port"] for rule in policy.get("egress", []) for port in rule["ports"]}

    judge = "--set=verifier.judge.model=m,verifier.judge.url="
    assert egress() == set()
    assert egress(f"{judge}https://judge/v1") == {53, 443}
    assert egress(f"{judge}http://judge:8000/v1") == {53, 8000}


def test_a_new_reward_function_is_served_by_new_pods_only():
    def selector(code):
        objects = chart(f"--set=trainer.files.reward\\.py={code}")
        (service,) = [
            each["spec"]["selector"]
            for each in objects
            if (each["kind"], each["metadata"]["name"]) == ("Service", "demo-verifier")
        ]
        return service

    assert selector("old") != selector("new")


def test_only_the_pods_of_a_runs_own_agent_get_its_episodes():
    def name(*flags):
        containers = {k: pod["containers"][0] for k, pod in pods(chart(AGENT, *flags)).items()}
        served = containers["agents"]["args"][0].removeprefix("--name=")
        assert f"--agent.name={served}" in containers["trainer"]["args"]
        return served

    assert "agents" not in pods(chart())
    assert name() == name("--set=agents.autoscaling.maxReplicas=3")
    assert (
        len({name(), name("--set=trainer.files.a\\.py=new"), name("--set=agents.image=b:2")}) == 3
    )
