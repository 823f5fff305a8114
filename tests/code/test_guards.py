"""Each guard, on files, sockets and processes made here. Every program also bounds itself."""

import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.processes import ROOT, wait_until
from tests.support.programs import ADDS, UNRULY, on_a_busy_core, unruly_programs


@pytest.fixture
def attempt(run):
    """Runs a statement, and names the error that stopped it."""

    def attempt(statement):
        imports = "import errno, fcntl, mmap, os, resource, signal, socket, subprocess, sys"
        handler = "except OSError as error: print(errno.errorcode[error.errno])"
        reply = run(f"{imports}\ntry: {statement}\n{handler}\nelse: print('allowed')")
        assert reply["outcome"] == "Success", reply
        return reply["stdout"].strip()

    return attempt


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_no_network(attempt, family, kind):
    with socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"\0vigor-{os.getpid()}")
        address = server.getsockname()
        if kind == socket.SOCK_STREAM:
            server.listen()
        assert attempt(f"socket.socket({family}, {kind}).connect({address!r})") == "EPERM"
        if family == socket.AF_UNIX:
            sends = f"socket.socketpair(type={kind})[0].sendto(b'x', {address!r})"
            assert attempt(sends) in ("EPERM", "EISCONN")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept() if kind == socket.SOCK_STREAM else server.recv(1)


@pytest.mark.parametrize(
    "statement",
    [
        "open(FILE).read()",
        "open(FILE, 'a').write('x')",
        "open(FILE + '.new', 'w')",
        "os.listdir(os.path.dirname(FILE))",
        "os.mkdir(FILE + '.new')",
        "os.remove(FILE)",
        "os.rename(FILE, 'mine')",
        "os.link(FILE, 'mine')",
        "os.symlink(FILE, 'mine')",
        "os.truncate(FILE, 0)",
        "os.open(FILE, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(FILE, 0o777)",
        "os.chown(FILE, 1, 1)",
        "os.utime(FILE, (0, 0))",
        "os.setxattr(FILE, 'user.mark', b'x')",
    ],
)
def test_no_files_outside(attempt, tmp_path, statement):
    file = tmp_path / "answers"
    file.write_text("42")
    before = file.stat()
    assert attempt(statement.replace("FILE", repr(str(file)))) != "allowed"
    assert (file.stat(), list(tmp_path.iterdir())) == (before, [file])
    assert file.read_text() == "42"


def test_python_is_readable_but_not_writable_and_the_project_is_neither(attempt):
    assert attempt("open(os.__file__).read()") == "allowed"
    assert attempt("os.open(os.__file__, os.O_WRONLY)") == "EACCES"
    assert attempt(f"open({str(ROOT / 'pyproject.toml')!r})") == "EACCES"


def test_the_scratch_folder_is_private_and_starts_empty(verifier, run, attempt):
    (verifier.scratch / "neighbour").write_text("x")
    assert attempt("open('../neighbour')") == "EACCES"
    (verifier.scratch / "neighbour").unlink()
    writes = "import os; print(os.listdir()); os.mkdir('d', 0o300); open('d/f', 'w').write('x')"
    assert [run(writes)["stdout"] for _ in range(3)] == ["[]\n"] * 3
    assert verifier.footprint()["scratch files"] == 0


def test_no_variable_or_descriptor_of_the_service(verifier, run, attempt):
    assert "hunter2" not in run("import os; print(os.environ)")["stdout"]
    assert attempt(f"open('/proc/{verifier.process.pid}/environ')") == "EACCES"
    assert attempt(f"open('/proc/{verifier.process.pid}/fd/1')") == "EACCES"
    assert {attempt(f"os.fstat({number})") for number in range(4, 16)} == {"EBADF"}


def memory_of(pid):
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if " rw" in line]
    with Path(f"/proc/{pid}/mem").open("rb") as memory:
        return b"".join(os.pread(memory.fileno(), end - start, start) for start, end in spans)


def test_a_program_inherits_no_secret_expected_value_or_earlier_result(verifier):
    def tests(argument):
        case = {"args": [argument], "expected": "the-expected-value"}
        return {"style": "call", "function": "f", "cases": [case]}

    earlier = [f"f = lambda _: 'the-expected-value'  # {n}" for n in range(8)]
    assert all(verdict["reward"] for verdict in verifier.judge(earlier, tests("")))
    waits = "import time\ndef f(_):\n    open('ready', 'w')\n    time.sleep(100)"
    with ThreadPoolExecutor() as threads:
        judged = threads.submit(verifier.judge, [waits], tests("its-argument"), time_limit_s=120)
        wait_until(lambda: list(verifier.scratch.glob("*/ready")), "the program")
        (program,) = verifier.programs()
        memory = memory_of(program.pid)
        program.terminate()
    assert judged.result()[0]["reward"] == 0
    assert b"its-argument" in memory
    assert b"the-expected-value" not in memory
    assert b"hunter2" not in memory


@pytest.mark.parametrize(
    "statement",
    [
        "os.kill(PID, signal.SIGKILL)",
        "signal.pidfd_send_signal(os.pidfd_open(PID), signal.SIGKILL)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, PID)",
        "resource.prlimit(PID, resource.RLIMIT_NOFILE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, PID, 19)",
        "os.sched_setaffinity(PID, {0})",
    ],
)
def test_no_hold_on_another_process(attempt, bystander, statement):
    assert attempt(statement.replace("PID", str(bystander.pid))) in ("EPERM", "ENOSYS")
    assert bystander.poll() is None


def test_a_program_may_signal_itself(attempt):
    assert attempt("signal.signal(10, lambda *_: 0); signal.raise_signal(10)") == "allowed"


@pytest.mark.parametrize(
    "statement",
    ["os.fork() or os._exit(0)", "subprocess.run(['true'])", "os.execv(sys.executable, ['-V'])"],
)
def test_no_other_process(attempt, statement):
    assert attempt(statement) == "EPERM"


def test_threads_are_counted(run):
    reply = run("""
import threading
threading.stack_size(2**16)
try:
    for _ in range(200): threading.Thread(target=threading.Event().wait, daemon=True).start()
except RuntimeError:
    print(threading.active_count())
""")
    assert reply["stdout"] == "64\n"


def test_memory_is_limited(run, attempt):
    assert run("bytearray(100 * 2**20)", memory_limit_MB=128)["outcome"] == "Success"
    assert "MemoryError" in run("bytearray(150 * 2**20)", memory_limit_MB=128)["stderr"]
    raises = "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))"
    assert "not allowed to raise" in run(raises)["stderr"]
    assert attempt("mmap.mmap(-1, 4096)") == "EPERM"
    assert attempt("[os.pipe() for _ in range(100)]") == "EMFILE"


@pytest.mark.parametrize(
    "program",
    [
        UNRULY["fills the disk"],
        UNRULY["makes files"],
        "import os\nfor _ in range(300): os.mkdir('d', 0o300); os.chdir('d')",
        "import tempfile\nheld = [tempfile.TemporaryFile() for _ in range(25)]\n"
        "for file in held: file.write(bytes(2**22))",
    ],
)
def test_disk_is_limited(verifier, run, program):
    reply = run(program)
    assert (reply["outcome"], reply["message"]) == ("Failed", "over the disk limit")
    assert verifier.footprint()["scratch files"] == 0


def test_one_file_is_limited(attempt):
    assert attempt("open('big', 'wb').truncate(65 * 2**20)") == "EFBIG"


def test_output_is_limited(run):
    reply = run(UNRULY["floods its output"])
    assert (reply["outcome"], reply["message"]) == ("Failed", "over the output limit")
    assert len(reply["stdout"]) == 16 * 2**20


@pytest.mark.parametrize(
    "program",
    [
        UNRULY["spins"],
        UNRULY["ignores signals"],
        "import os, signal\nos.kill(os.getpid(), signal.SIGSTOP)",
        "import os, time\nos.closerange(0, 64)\ntime.sleep(20)",
        "import threading, time\nthreading.Thread(target=time.sleep, args=[20]).start()",
    ],
)
def test_time_is_limited(verifier, program):
    (verdict,) = verifier.judge([program], time_limit_s=0.2)
    assert verdict["detail"] == "test 1: over the time limit"
    assert not verifier.programs()


def test_waiting_for_a_cpu_is_not_charged(verifier):
    needs_cpu = "import time\nwhile time.process_time() < 0.3: pass\n" + ADDS
    with on_a_busy_core(verifier.workers()):
        started = time.monotonic()
        (verdict,) = verifier.judge([needs_cpu], time_limit_s=0.5)
        assert time.monotonic() - started > 0.5
    assert verdict["reward"] == 1


def test_everything_is_given_back_after_unruly_programs(verifier):
    verifier.judge([f"{ADDS}  # before {n}" for n in range(4)])
    before = verifier.footprint()
    verdicts = verifier.judge(unruly_programs(40), time_limit_s=0.1, memory_limit_mb=32)
    assert {(verdict["status"], verdict["reward"]) for verdict in verdicts} == {("ok", 0)}
    after = verifier.footprint()
    assert after.pop("memory MB") < before.pop("memory MB") + 32
    assert after.pop("open files") <= before.pop("open files")
    assert after == before
    assert verifier.judge([f"{ADDS}  # after"])[0]["reward"] == 1
