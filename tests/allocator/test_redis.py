"""Real Redis servers, set up and failing as managed ones do."""

import asyncio
import contextlib
import signal
import subprocess

import pytest
from redis import Redis

from tests.support.allocators import batch_of, eventually, uniform
from tests.support.processes import ROOT, Server, free_port, redis_server, vigor_server
from vigor_client import AsyncClient
from vigor_proto import VigorError

PREFIX = "vigor:{default}:"
NO_DELAY = ("--repl-diskless-sync-delay", 0)


@pytest.fixture
def redis(tmp_path_factory):
    """Starts a server. Ask for it before `start`, so that it outlasts the allocators."""
    with contextlib.ExitStack() as stack:

        def start(*flags, password=None):
            flags += ("--requirepass", password, "--masterauth", password) if password else ()
            server = stack.enter_context(redis_server(tmp_path_factory.mktemp("redis"), *flags))
            server.admin = stack.enter_context(Redis(port=server.port, password=password))
            return server

        yield start


@pytest.fixture
def sentinel(tmp_path_factory, redis):
    with contextlib.ExitStack() as stack:

        def start(primary, *lines):
            config, port = tmp_path_factory.mktemp("sentinel") / "sentinel.conf", free_port()
            monitor = f"sentinel monitor main 127.0.0.1 {primary.port} 1"
            config.write_text("\n".join([f"port {port}", "bind 127.0.0.1", monitor, *lines]))
            command = [primary.command[0], config, "--sentinel"]
            return stack.enter_context(Server(command, port, ready_path=None))

        yield start


async def run(api, batch):
    async with AsyncClient(str(api.base_url), patience_s=60) as client, asyncio.timeout(90):
        return await client.run(batch)


async def until_in_step(primary, replica):
    def offset(server):
        return server.admin.info("replication")["master_repl_offset"]

    await eventually(lambda: replica.admin.info("replication")["master_link_status"] == "up")
    written = offset(primary)
    await eventually(lambda: offset(replica) >= written)


async def test_the_allocator_follows_a_name_that_moves_to_a_new_primary(
    redis, start, engine, tmp_path_factory
):
    # A link to a socket stands in for DNS: open connections stay where they are.
    name = (folder := tmp_path_factory.mktemp("s")) / "name"
    old = redis("--unixsocket", folder / "old", *NO_DELAY)
    new = redis("--unixsocket", folder / "new", "--replicaof", "127.0.0.1", old.port)
    name.symlink_to("old")
    api = await start(redis=f"unix://{name}")
    engine.gate.clear()
    await api.submit(batch := batch_of(4, strategy=uniform(2)))
    await eventually(lambda: engine.running == 8)
    await until_in_step(old, new)
    new.admin.replicaof("no", "one")
    name.unlink()
    name.symlink_to("new")
    old.admin.replicaof("127.0.0.1", new.port)
    engine.gate.set()
    assert (await run(api, batch)).summary.rollouts == 8
    assert new.admin.hget(f"{PREFIX}journal:batch:batch", "status") == b"completed"


async def test_sentinel_leads_away_from_a_primary_that_froze(redis, sentinel, start, engine):
    old = redis(*NO_DELAY, password="p@ss")
    new = redis("--replicaof", "127.0.0.1", old.port, password="p@ss")
    await until_in_step(old, new)
    login = ["user default off", "user asker on >own +@all"]
    quick = ["sentinel auth-pass main p@ss", "sentinel down-after-milliseconds main 1000"]
    watcher = sentinel(old, *login, *quick, "sentinel config-epoch main 5")
    # One Sentinel is not running, and one names a primary of long ago.
    outdated = sentinel(redis(), *login)
    hosts = ",".join(f"127.0.0.1:{port}" for port in (free_port(), outdated.port, watcher.port))
    query = "sentinel_username=asker&sentinel_password=own"
    api = await start(redis=f"redis+sentinel://:p%40ss@{hosts}/main/2?{query}")
    (await api.put("/v1/policy", json={"version": 3, "path": "/w/3"})).raise_for_status()
    engine.gate.clear()
    await api.submit(batch := batch_of(4, strategy=uniform(2)))
    await eventually(lambda: engine.running == 8)
    await until_in_step(old, new)
    with Redis(port=watcher.port, username="asker", password="own") as asked:
        await eventually(lambda: asked.sentinel_slaves("main"))
    old.signal(signal.SIGSTOP)
    engine.gate.set()
    result = await run(api, batch)
    assert [r.policy_version for group in result.groups for r in group.rollouts] == [3] * 8
    assert "db2" in new.admin.info("keyspace")


async def test_a_policy_that_a_failover_lost_is_written_back(redis, start):
    server = redis()
    api = await start(redis=server.url)
    await api.put("/v1/policy", json={"version": 1, "path": "/w/1"})
    before = server.admin.dump(f"{PREFIX}pool")
    await api.put("/v1/policy", json={"version": 2, "path": "/w/2"})
    server.admin.restore(f"{PREFIX}pool", 0, before, replace=True)
    assert (await api.get("/v1/policy")).json()["version"] == 2
    newcomer = await start(redis=server.url)
    assert (await newcomer.get("/v1/policy")).json()["version"] == 2


@pytest.mark.parametrize("key", ["groups", "batch"])
async def test_a_batch_with_an_evicted_key_runs_again(redis, start, key):
    server = redis()
    api = await start(redis=server.url)
    await api.submit(batch := batch_of(2, strategy=uniform(2)))
    first = await api.until(lambda progress: progress["status"] == "completed")
    assert server.admin.delete(f"{PREFIX}journal:{key}:batch")
    assert (await run(api, batch)).summary.rollouts == 4
    assert (await api.progress())["attempt"] != first["attempt"]


async def test_a_full_redis_refuses_batches_says_why_and_recovers(redis, start, engine):
    server = redis()
    api = await start(redis=server.url)
    await run(api, batch_of(1, "read"))
    await api.submit(batch_of(1, "unread"))
    await api.until(lambda progress: progress["status"] == "completed", "unread")
    engine.gate.clear()
    await api.submit(waiting := batch_of(2, strategy=uniform(2)))
    await eventually(lambda: engine.running == 4)
    server.admin.config_set("maxmemory", 1)
    refusal = await api.post("/v1/batches", json=batch_of(1, "late"))
    assert refusal.status_code == 429 and "maxmemory" in refusal.json()["detail"]
    assert (await api.get("/v1/engines")).status_code == 200
    assert (await api.get("/v1/batches/read")).status_code == 404
    assert (await api.read("unread"))[1]["status"] == "completed"
    engine.gate.set()
    await api.until(lambda progress: "maxmemory" in (progress["waiting_for"] or ""))
    server.admin.config_set("maxmemory", 0)
    result = await run(api, waiting)
    assert (result.summary.rollouts, result.summary.error) == (4, None)


async def test_a_managed_redis_needs_only_the_manuals_rights(redis, start, caplog):
    page = (ROOT / "docs/operations.md").read_text()
    rules = page.partition("ACL SETUSER vigor ")[2].partition("\n")[0].split()
    forbidden = ["--rename-command", "CONFIG", "", "--rename-command", "HELLO", ""]
    server = redis("--maxmemory", "30mb", "--maxmemory-policy", "volatile-lru", *forbidden)
    with Redis(port=server.port, protocol=2) as admin:
        admin.execute_command("ACL SETUSER", "vigor", *rules)
        api = await start(redis=f"redis://vigor:PASSWORD@127.0.0.1:{server.port}")
        assert (await run(api, batch_of(2))).summary.status == "completed"
        denied = {entry["object"] for entry in admin.acl_log()}
    assert not denied
    for warning in ("volatile-lru", "appendonly is off", "lowers --max-journal-mb to 20"):
        assert warning in caplog.text
    large = batch_of(1, "large")
    large["prompts"][0]["metadata"] = {"padding": "x" * 21 * 2**20}
    assert (await api.post("/v1/batches", json=large)).status_code == 413


async def test_two_namespaces_share_a_redis_and_a_verifier_but_no_batch(start, shared):
    ours, theirs = await start(**shared), await start(**shared | {"namespace": "theirs"})
    assert len((await ours.run(batch_of(2)))[0]) == 2
    assert (await theirs.get("/v1/batches/batch")).status_code == 404
    assert len((await theirs.run(batch_of(3)))[0]) == 3


async def test_redis_over_tls(redis, start, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=r -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    files = ["--tls-key-file", key, "--tls-cert-file", certificate]
    redis("--tls-port", port, "--tls-auth-clients", "no", *files)
    api = await start(redis=f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}")
    assert (await run(api, batch_of(1))).summary.status == "completed"


NO_INFO = ["--rename-command", "INFO", ""]


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (["--cluster-enabled", "yes", "--cluster-port", free_port], "Redis Cluster is not supp"),
        (["--cluster-enabled", "yes", "--cluster-port", free_port, *NO_INFO], "Redis Cluster"),
        (["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"], "set it to noeviction"),
        (["--requirepass", "secret"], "the user or the password"),
        (["--user", "default", "on", "nopass", "~*", "resetchannels", "+@all"], "&vigor:"),
        (["--user", "default", "on", "nopass", "~other:*", "&*", "+@all"], "~vigor:"),
        (["--user", "default", "on", "nopass", "~*", "&*", "+@all", "-@write"], "lacks a right"),
        (["--rename-command", "EVALSHA", ""], "Lua scripts"),
    ],
)
async def test_a_redis_that_cannot_serve_is_refused_at_start_up(redis, start, setup, cause):
    server = redis(*[flag() if callable(flag) else flag for flag in setup])
    with pytest.raises(VigorError, match=cause):
        await start(redis=server.url)


def test_a_redis_that_starts_late_is_checked_then(tmp_path):
    late = redis_server(tmp_path, "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lfu")
    with vigor_server("allocator", "--redis", late.url, ready_path="/healthz") as allocator, late:
        assert allocator.process.wait(60) == 1
        assert "error: --redis: maxmemory-policy is allkeys-lfu" in allocator.log()
        assert "Traceback" not in allocator.log()


@pytest.mark.parametrize(("fsync", "warns"), [("everysec", True), ("always", False)])
async def test_only_a_redis_that_can_lose_writes_is_warned_of(redis, start, caplog, fsync, warns):
    await start(redis=redis("--appendonly", "yes", "--appendfsync", fsync).url)
    assert ("Redis: " in caplog.text) == warns


async def test_a_sentinel_given_as_a_server_is_named(redis, sentinel, start):
    port = sentinel(redis()).port
    with pytest.raises(VigorError, match=r"write redis\+sentinel://"):
        await start(redis=f"redis://127.0.0.1:{port}")
    with pytest.raises(VigorError, match="has the form"):
        await start(redis=f"redis+sentinel://127.0.0.1:{port}")
    api = await start(redis=f"redis+sentinel://127.0.0.1:{port}/typo")
    assert "no Sentinel names the primary 'typo'" in (await api.get("/readyz")).json()["detail"]
