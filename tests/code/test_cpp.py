"""C++, with the guards of `test_guards`. Every program also bounds itself.

Compiling is slow, so one program holds every probe, and its input names the one to try.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from prometheus_client import CollectorRegistry

from tests.support import simulated_model
from tests.support.allocators import allocator, batch_of, uniform
from tests.support.processes import ROOT, wait_until
from tests.support.programs import ADDITION, ADDS, asserts, on_a_busy_core
from tests.support.simulated_engine import SimulatedEngine
from vigor_client import AsyncClient
from vigor_proto import CodeTask
from vigor_verifier.code import cpp
from vigor_verifier.code.extract import extract_cpp
from vigor_verifier.code.grader import CodeGrader
from vigor_verifier.code.settings import CodeSettings
from vigor_verifier.sandbox.pool import SandboxPool
from vigor_verifier.sandbox.protocol import MB, Limits

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")

SUM = """#include <bits/stdc++.h>
using namespace std;
int main() { long a, b; cin >> a >> b; cout << a + b << endl; }
"""
# Each is an expression that is negative, with errno set, if it was refused.
FILE_PROBES = [
    "open(arg, O_RDONLY)",
    "open(arg, O_WRONLY | O_APPEND)",
    "open(arg, O_RDONLY | O_TRUNC)",
    'open(strcat(arg, ".new"), O_WRONLY | O_CREAT, 0600)',
    "open(dirname(arg), O_DIRECTORY)",
    'mkdir(strcat(arg, ".new"), 0700)',
    "unlink(arg)",
    'rename(arg, "mine")',
    'link(arg, "mine")',
    'symlink(arg, "mine")',
    "truncate(arg, 0)",
    "chmod(arg, 0777)",
    "chown(arg, 1, 1)",
    "utimes(arg, 0)",
    'setxattr(arg, "user.mark", "x", 1, 0)',
]
PROCESS_PROBES = [
    "kill(atoi(arg), SIGKILL)",
    "syscall(SYS_pidfd_open, atoi(arg), 0)",
    "fcntl(0, F_SETOWN, atoi(arg))",
    "prlimit(atoi(arg), RLIMIT_NOFILE, &none, 0)",
    "setpriority(PRIO_PROCESS, atoi(arg), 19)",
    "sched_setaffinity(atoi(arg), 8, (cpu_set_t*) &one)",
]
REFUSED = {
    "fork() ?: (_exit(0), 0)": "EPERM",
    'execv("/proc/self/exe", args)': "EPERM",
    'syscall(SYS_execveat, AT_FDCWD, "/proc/self/exe", args, 0, 0)': "EPERM",
    "posix_spawn(0, args[0], 0, 0, args, 0) ? -1 : 0": "EPERM",
    "malloc(200 << 20) ? 0 : -1": "ENOMEM",
    "setrlimit(RLIMIT_AS, &unlimited)": "EPERM",
    "(long) mmap(0, 4096, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0)": "EPERM",
    "({ int last; TIMES(100) last = dup(0); last; })": "EMFILE",
    'ftruncate(creat("big"), 65 << 20)': "EFBIG",
    "({ int most = -1; TIMES(64) if (n > 2 && fcntl(n, F_GETFD) >= 0) most = n; most; })": "EBADF",
    '(errno = ENOENT, getenv("SERVICE_SECRET") ? 0 : -1)': "ENOENT",
}
ALLOWED = [
    "malloc(100 << 20) ? 0 : -1",
    'write(creat("own"), "x", 1)',
    'open("own", O_RDONLY) < 0 ? 0 : -1',
    "(signal(SIGUSR1, SIG_IGN), raise(SIGUSR1))",
    "deep(500000)",
    "({ int threads = 1; pthread_t t; pthread_attr_t a; pthread_attr_init(&a);"
    "pthread_attr_setstacksize(&a, 1 << 17);"
    "TIMES(200) threads += !pthread_create(&t, &a, nap, 0); threads == 64 ? 0 : -1; })",
]
LIMITED = {
    "({ while (clock() < 5 * CLOCKS_PER_SEC); 0; })": "time",
    "({ sigset_t s; sigfillset(&s); sigprocmask(SIG_BLOCK, &s, 0); sleep(20); })": "time",
    "raise(SIGSTOP)": "time",
    "({ TIMES(64) close(n); sleep(20); })": "time",
    "({ TIMES(100) write(1, block, 1 << 20); 0; })": "output",
    '({ TIMES(25) { sprintf(arg, "%d", n); write(creat(arg), block, 1 << 22); } 0; })': "disk",
    '({ TIMES(1000) { sprintf(arg, "%d", n); close(creat(arg)); } 0; })': "disk",
}
NEEDS_CPU = "({ while (clock() < 0.3 * CLOCKS_PER_SEC); 0; })"
CONNECTS = (
    "({ int s = socket(AF_INET, SOCK_STREAM, 0); sockaddr_in to = {AF_INET, htons(atoi(arg)),"
    "{htonl(INADDR_LOOPBACK)}}; s < 0 ? s : connect(s, (sockaddr*) &to, sizeof to); })"
)
OTHER_SOCKETS = ["socket(AF_UNIX, SOCK_STREAM, 0)", "socket(AF_INET, SOCK_DGRAM, 0)"]
PROBES = [*FILE_PROBES, *PROCESS_PROBES, *REFUSED, *ALLOWED, *LIMITED, *OTHER_SOCKETS]
PROBES += [NEEDS_CPU, CONNECTS]
HEADERS = """
    errno fcntl libgen netinet/in pthread signal spawn stdio stdlib string sys/mman sys/resource
    sys/stat sys/syscall sys/time sys/xattr unistd
"""
PROBING = (
    "".join(f"#include <{name}.h>\n" for name in HEADERS.split())
    + """
#define TIMES(count) for (int n = 0; n < count; n++)
#define creat(name) open(name, O_WRONLY | O_CREAT, 0600)
char arg[4096], block[1 << 22]; rlimit none, unlimited = {RLIM_INFINITY, RLIM_INFINITY};
long one = 1;
void* nap(void*) { sleep(20); return 0; }
int deep(int n) { volatile char frame[64] = {}; return n ? deep(n - 1) + frame[n % 64] : 0; }
int main(int, char** args) {
    int probe; long result = 0;
    if (scanf("%d %s", &probe, arg) < 1) return 9;
    switch (probe) { CASES }
    puts(result < 0 ? strerrorname_np(errno) : "allowed");
}
""".replace("CASES", "".join(f"case {n}: result = {p}; break;\n" for n, p in enumerate(PROBES)))
)


def judge(verifier, *programs, **task):
    return verifier.judge([f"```cpp\n{p}\n```" for p in programs], language="cpp", **task)


@needs_compiler
def test_programs_are_compiled_and_judged(verifier):
    c = '#include <stdio.h>\nint main() { int a, b; scanf("%d %d", &a, &b); BODY }'
    expected = {
        SUM: None,
        SUM.replace("a + b", "a - b"): "test 1: wrong output",
        c.replace("BODY", "oops;"): "does not compile: main.cpp:2:",
        c.replace("BODY", 'puts("3"); return 2;'): "test 1: exited with status 2",
        c.replace("BODY", "*(volatile int*) 0 = 1;"): "test 1: killed by a signal: Segm",
        "int f(); int main() { return f(); }": "undefined reference to `f()'",
        # Right as C++17, whose `std` has no `numbers`.
        "#include <cstdio>\n#if __cplusplus > 201703L\n#include <numbers>\n#endif\n"
        'using namespace std; int numbers = 3; int main() { printf("%d", numbers); }': None,
    }
    for verdict, detail in zip(judge(verifier, *expected), expected.values(), strict=True):
        assert (verdict["status"], verdict["reward"]) == ("ok", float(detail is None)), verdict
        assert (detail or "") in (verdict["detail"] or "")
    assert verifier.judge([ADDS], language="cpp")[0]["reward"] == 0
    assert judge(verifier, SUM, tests=asserts("assert f()"))[0]["status"] == "invalid_task"


@needs_compiler
async def test_through_the_sdk_and_the_allocator_with_a_checker(verifier, monkeypatch):
    program = '\n```cpp\n#include <cstdio>\nint main() { std::puts("OUTPUT"); }\n```'
    for token, output in ((simulated_model._RIGHT, "4 6"), (simulated_model._WRONG, "4 7")):
        text = program.replace("OUTPUT", output)
        monkeypatch.setitem(simulated_model._SPECIAL_TEXTS, token, text)
    # So large that the SDK sends it apart, as a stored test set.
    cases = [{"input": "10" + " " * 20_000, "output": "1 9"}]
    checker = "def check(given, _, output): return sum(map(int, output.split())) == int(given)"
    tests = {"style": "stdio", "cases": cases, "checker": checker}
    task = {"type": "code", "language": "cpp", "tests": tests}
    async with (
        SimulatedEngine(pass_rate=lambda _: 0.5, sigma=0) as engine,
        allocator(engine=[engine.url], verifier=[verifier.server.url], vocab_size=50_000) as api,
        AsyncClient(str(api.base_url)) as client,
    ):
        (group,) = (await client.run(batch_of(1, task=task, strategy=uniform(16), seed=0))).groups
    assert {("4 6" in r.text, r.reward) for r in group.rollouts} == {(True, 1), (False, 0)}


@needs_compiler
def test_the_compiler_reads_no_file_outside_and_is_limited(verifier, tmp_path):
    secret = tmp_path / "answers.h"
    secret.write_text("the-secret-answer")
    programs = {
        f'#include "{secret}"': "Permission denied",
        f'#include "{ROOT / "pyproject.toml"}"': "Permission denied",
        f'#include "/proc/{verifier.process.pid}/environ"': "Permission denied",
        f'asm(".incbin \\"{secret}\\"");': "file not found",
        f'#line 1 "{secret}"\nint x = oops;': "oops",
        'asm(".data; .fill 70000000, 1, 1");': "does not compile",
    }
    verdicts = judge(verifier, *(f"{text}\nint main() {{}}" for text in programs))
    for verdict, detail in zip(verdicts, programs.values(), strict=True):
        assert (verdict["status"], verdict["reward"]) == ("ok", 0)
        assert detail in verdict["detail"] and "the-secret" not in verdict["detail"]
    assert verifier.footprint()["scratch files"] == 0


@needs_compiler
def test_a_program_has_no_secret_or_further_right_and_ends_with_its_worker(verifier):
    waits = "#include <unistd.h>\nint main() { sleep(100); }"
    tests = {"style": "stdio", "cases": [{"input": "", "output": "the-expected-value"}]}

    def running():
        return [p for p in verifier.programs() if is_main(p)]

    def is_main(process):
        with contextlib.suppress(psutil.NoSuchProcess):  # The compiler's processes come and go.
            return process.cmdline() == ["main"]
        return False

    with ThreadPoolExecutor() as threads:
        judged = threads.submit(judge, verifier, waits, tests=tests, time_limit_s=120)
        wait_until(running, "the program")
        (program,) = running()
        status = Path(f"/proc/{program.pid}/status").read_text()
        assert int(status.split("CapPrm:")[1].split()[0], 16) & ~0b110 == 0
        assert set(program.environ()) == {"LC_ALL", "MALLOC_ARENA_MAX"}
        program.parent().kill()
        wait_until(lambda: not is_main(program), "its end")
        wait_until(running, "the second try")
        running()[0].terminate()
    assert judged.result()[0]["reward"] == 0


@needs_compiler
async def test_the_guards_hold(tmp_path, monkeypatch):
    """Beneath the service, which would not show a program's output."""
    monkeypatch.setenv("SERVICE_SECRET", "hunter2")
    monkeypatch.setattr("vigor_verifier.code.toolchain._PRECOMPILED", "")
    (outside := tmp_path / "outside").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    (file := outside / "answers").write_text("42")
    before = file.stat()
    pool = SandboxPool(1, scratch, CollectorRegistry())
    compiler = cpp.CppCompiler(pool, scratch)
    await pool.start()
    bystander = subprocess.Popen(["sleep", "600"])
    try:
        toolchain = await compiler.toolchain()
        with pytest.raises(PermissionError):
            os.pwrite(toolchain.header, b"x", 0)
        async with pool.borrow() as worker:
            program = await cpp.build(toolchain, worker, PROBING)

            async def attempt(probe, argument="-", time_s=10):
                given = f"{PROBES.index(probe)} {argument}".encode()
                outcome = await worker.run(program, Limits(time_s, 128 * MB, MB), given)
                is_over = outcome.ending.cause != "exit"
                return outcome.ending.cause if is_over else outcome.stdout.decode().strip()

            for probe in FILE_PROBES:
                assert await attempt(probe, file) in ("EACCES", "EPERM", "ENOSYS", "EXDEV"), probe
            assert (file.stat(), list(outside.iterdir())) == (before, [file])
            for path in (os.__file__, f"/proc/{os.getpid()}/environ", "/usr/include/stdio.h"):
                assert await attempt(FILE_PROBES[0], path) == "EACCES"
            for probe in PROCESS_PROBES:
                assert await attempt(probe, bystander.pid) in ("EPERM", "ENOSYS"), probe
            assert bystander.poll() is None
            with socket.create_server(("127.0.0.1", 0)) as server:
                for probe in (CONNECTS, *OTHER_SOCKETS):
                    assert await attempt(probe, server.getsockname()[1]) == "EPERM"
            for probe, result in (REFUSED | dict.fromkeys(ALLOWED, "allowed")).items():
                assert await attempt(probe) == result, probe
            for probe, limit in LIMITED.items():
                assert await attempt(probe, time_s=0.2 if limit == "time" else 10) == limit, probe
            assert not list(scratch.glob("*/*"))
            # Waiting for a CPU is not charged, so the program lasts past its limit.
            # Unlike `cmdline`, `as_dict` does not raise for an earlier test's zombie.
            children = psutil.Process().children()
            workers = [p for p in children if str(scratch) in str(p.as_dict(["cmdline"]))]
            with on_a_busy_core(workers):
                started = time.monotonic()
                assert await attempt(NEEDS_CPU, time_s=0.5) == "allowed"
                assert time.monotonic() - started > 0.5

            monkeypatch.setattr(cpp, "_TOOL_LIMITS", Limits(0.2, 2048 * MB, MB))
            slow = "constexpr long f(int n) { long s = 0; while (n--) s += n; return s; }\n"
            slow += "".join(f"static_assert(f({200_000 + n}));" for n in range(100))
            with pytest.raises(cpp.CompileError, match="passed its time limit"):
                await cpp.build(toolchain, worker, slow)
            monkeypatch.setattr(cpp, "_TOOL_LIMITS", Limits(20, 256 * MB, MB))
            with pytest.raises(cpp.CompileError, match="out of memory"):
                await cpp.build(toolchain, worker, '#include "/dev/urandom"')
    finally:
        bystander.kill()
        bystander.wait()
        await compiler.close()
        await pool.stop()


async def test_without_a_compiler_only_cpp_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    async with CodeGrader(CodeSettings(), 1, CollectorRegistry()) as code:
        (refused,) = await code.grade(CodeTask(language="cpp", tests=ADDITION), [SUM])
        (passed,) = await code.grade(CodeTask(tests=ADDITION), [ADDS])
    assert (refused.status, refused.failure, refused.reward) == ("error", "setup", None)
    assert "no g++" in refused.detail
    assert passed.reward == 1


MAIN = "int main() { f(); }\n"


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        (f"```c++\n{SUM}```\nRun it:\n```bash\ng++ a.cpp\n```\n```\n3\n```", SUM),
        (f"```cpp\n#include <a>\n{MAIN}```\nBetter:\n```\n{SUM}```", SUM),
        (f"```cpp\n{SUM}```\nFor example:\n```cpp\n{MAIN}```", SUM),
        (f"```cpp\n#include <a>\n```\n```\n1 2\n```\n```cpp\n{MAIN}```", f"#include <a>\n\n{MAIN}"),
        (f"Here it is.\n{SUM}That is all.", SUM),
        (f"{SUM}```\nThat closes the prompt's fence.", SUM),
        (f"```python\n{ADDS}\n```", ""),
    ],
)
def test_the_program_is_found(reply, program):
    assert extract_cpp(reply).strip() == program.strip()


def test_a_program_that_was_cut_off_does_not_count():
    assert extract_cpp(f"```cpp\n{SUM}", is_cut_off=True) == extract_cpp(SUM, is_cut_off=True) == ""
