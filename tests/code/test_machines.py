"""The sandbox as an ordinary user, in a locked-down container, and where it cannot hold."""

import os
import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry

from tests.support.programs import ADDITION, ADDS
from vigor_proto import CodeTask
from vigor_verifier.code.grader import CodeGrader
from vigor_verifier.code.run_code import RunCodeRequest, run_code
from vigor_verifier.code.settings import CodeSettings
from vigor_verifier.sandbox.syscalls import this_architecture

PROGRAM = """
import os, threading, zlib
os.mkdir("hidden", 0o300)
open("hidden/file", "w").write("x")
for forbidden in (lambda: os.fork() or os._exit(0), lambda: open("/proc/self/status")):
    try:
        forbidden()
    except PermissionError:
        threading.Thread(target=os.write, args=[1, b"denied "]).start()
"""
DRIVER = f"""
import asyncio
from prometheus_client import CollectorRegistry
from vigor_verifier.sandbox.pool import Limits, SandboxPool, Program

async def main():
    pool = SandboxPool(1, None, CollectorRegistry())
    await pool.start()
    if pool.refusal:
        print(pool.refusal)
        return await pool.stop()
    async with pool.borrow() as worker:
        for _ in range(2):
            outcome = await worker.run(Program({PROGRAM!r}), Limits(10, 2**28, 2**20))
            print(outcome.stdout.decode(), outcome.report.decode())
    await pool.stop()

asyncio.run(main())
"""
FAILS_ONE_CALL = """
import ctypes, struct
from vigor_verifier.sandbox.syscalls import syscall
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, {number}), (6, 0, 0, 0x50026), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
syscall("prctl", 38, 1, 0, 0, 0)
syscall("seccomp", 1, 0, struct.pack("HP", len(steps), ctypes.addressof(code)))
"""
# The mounts are those of a new namespace, which ends with the command.
READ_ONLY = """
mountpoint -q /tmp && mount -o remount,bind,ro /tmp
mount -o remount,bind,ro / && mount -t tmpfs tmpfs /dev/shm && ! test -w /tmp &&
exec setpriv --bounding-set=-all --inh-caps=-all --no-new-privs "$@"
"""


def python(launcher, script):
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [*launcher, "-B", "-c", script]
    return subprocess.run(command, env=env, cwd="/", capture_output=True, text=True, timeout=300)


def assert_confines(*launchers):
    checks = "import prometheus_client, sys, vigor_verifier; assert sys.version_info >= (3, 11)"
    usable = [launcher for launcher in launchers if python(launcher, checks).returncode == 0]
    if not usable:
        pytest.skip("this machine cannot start Python that way")
    done = python(usable[0], DRIVER)
    assert done.stdout.split() == ["denied"] * 4, done


def test_as_an_ordinary_user():
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.getuid() == 0)
    assert_confines([*nobody, "env", sys.executable], [*nobody, "env", "/usr/bin/python3"])


def test_with_a_read_only_root_and_no_capabilities():
    namespaces = ["unshare", "--map-root-user", "--mount"]
    assert_confines([*namespaces, "sh", "-c", READ_ONLY, "sh", sys.executable])


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("landlock_create_ruleset", "Landlock is unavailable"),
        ("landlock_restrict_self", "cannot confine a program: [Errno 38] landlock_restrict_self"),
        ("seccomp", "cannot confine a program: [Errno 38] seccomp"),
        ("pidfd_open", "pidfd_open"),
    ],
)
def test_a_kernel_that_lacks_a_guard_is_refused(call, reason):
    lacking = FAILS_ONE_CALL.format(number=this_architecture().numbers[call])
    done = python([sys.executable], lacking + DRIVER)
    assert done.stdout.startswith("code tasks are refused"), done
    assert reason in done.stdout


async def test_another_system_is_refused_with_the_reason(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    this_architecture.cache_clear()
    async with CodeGrader(CodeSettings(), 1, CollectorRegistry()) as grader:
        (verdict,) = await grader.grade(CodeTask(tests=ADDITION), [ADDS])
        reply = await run_code(grader.pool, RunCodeRequest(code=ADDS, language="python"))
    assert (verdict.status, verdict.reward) == ("error", None)
    assert "needs 64-bit Linux" in verdict.detail
    assert (reply.status, reply.message) == ("SandboxError", verdict.detail)


async def test_an_unwritable_scratch_folder_is_refused_with_the_reason(tmp_path):
    settings = CodeSettings(scratch_dir=tmp_path / "absent")
    async with CodeGrader(settings, 1, CollectorRegistry()) as grader:
        assert "--scratch-dir" in grader.refusal
