"""Linux system calls by name, for those that Python does not wrap on every build."""

import ctypes
import os
import platform
import sys
from functools import cache
from typing import NamedTuple

from vigor_verifier.sandbox.protocol import SandboxError

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_X86_64 = """
    read=0 write=1 open=2 close=3 stat=4 fstat=5 lstat=6 poll=7 lseek=8 mmap=9 mprotect=10 munmap=11
    brk=12 rt_sigaction=13 rt_sigprocmask=14 rt_sigreturn=15 ioctl=16 pread64=17 pwrite64=18
    readv=19 writev=20 access=21 pipe=22 select=23 sched_yield=24 mremap=25 madvise=28 dup=32
    dup2=33 pause=34 nanosleep=35 getitimer=36 alarm=37 setitimer=38 getpid=39 socket=41 sendto=44
    recvfrom=45 sendmsg=46 recvmsg=47 getsockname=51 socketpair=53 clone=56 fork=57 vfork=58
    execve=59 exit=60 kill=62 uname=63 fcntl=72 fsync=74 fdatasync=75 ftruncate=77 getcwd=79
    chdir=80 fchdir=81 rename=82 mkdir=83 rmdir=84 unlink=87 readlink=89 chmod=90 fchmod=91
    gettimeofday=96 getrlimit=97 getrusage=98 sysinfo=99 times=100 getuid=102 getgid=104 geteuid=107
    getegid=108 getppid=110 capget=125 capset=126 rt_sigpending=127 rt_sigtimedwait=128
    rt_sigsuspend=130 sigaltstack=131 prctl=157 arch_prctl=158 gettid=186 time=201 futex=202
    sched_getaffinity=204 getdents64=217 set_tid_address=218 restart_syscall=219 clock_gettime=228
    clock_getres=229 clock_nanosleep=230 exit_group=231 epoll_wait=232 epoll_ctl=233 tgkill=234
    openat=257 mkdirat=258 newfstatat=262 unlinkat=263 renameat=264 readlinkat=267 fchmodat=268
    faccessat=269 pselect6=270 ppoll=271 set_robust_list=273 utimensat=280 epoll_pwait=281
    eventfd2=290 epoll_create1=291 dup3=292 pipe2=293 prlimit64=302 getcpu=309 seccomp=317
    getrandom=318 memfd_create=319 execveat=322 statx=332 rseq=334 pidfd_open=434 close_range=436
    faccessat2=439 landlock_create_ruleset=444 landlock_add_rule=445 landlock_restrict_self=446
"""
_AARCH64 = """
    getcwd=17 eventfd2=19 epoll_create1=20 epoll_ctl=21 epoll_pwait=22 dup=23 dup3=24 fcntl=25
    ioctl=29 mkdirat=34 unlinkat=35 renameat=38 ftruncate=46 faccessat=48 chdir=49 fchdir=50
    fchmod=52 fchmodat=53 openat=56 close=57 pipe2=59 getdents64=61 lseek=62 read=63 write=64
    readv=65 writev=66 pread64=67 pwrite64=68 pselect6=72 ppoll=73 readlinkat=78 newfstatat=79
    fstat=80 fsync=82 fdatasync=83 utimensat=88 capget=90 capset=91 exit=93 exit_group=94
    set_tid_address=96 futex=98 set_robust_list=99 nanosleep=101 getitimer=102 setitimer=103
    clock_gettime=113 clock_getres=114 clock_nanosleep=115 sched_getaffinity=123 sched_yield=124
    restart_syscall=128 kill=129 tgkill=131 sigaltstack=132 rt_sigsuspend=133 rt_sigaction=134
    rt_sigprocmask=135 rt_sigpending=136 rt_sigtimedwait=137 rt_sigreturn=139 times=153 uname=160
    getrlimit=163 getrusage=165 prctl=167 getcpu=168 gettimeofday=169 getpid=172 getppid=173
    getuid=174 geteuid=175 getgid=176 getegid=177 gettid=178 sysinfo=179 socket=198 socketpair=199
    getsockname=204 sendto=206 recvfrom=207 sendmsg=211 recvmsg=212 brk=214 munmap=215 mremap=216
    clone=220 execve=221 mmap=222 mprotect=226 madvise=233 prlimit64=261 seccomp=277 getrandom=278
    memfd_create=279 execveat=281 statx=291 rseq=293 pidfd_open=434 close_range=436 faccessat2=439
    landlock_create_ruleset=444 landlock_add_rule=445 landlock_restrict_self=446
"""


class Architecture(NamedTuple):
    audit_id: int
    numbers: dict[str, int]


def _numbers(table: str) -> dict[str, int]:
    return {name: int(number) for name, number in (pair.split("=") for pair in table.split())}


ARCHITECTURES = {
    "x86_64": Architecture(0xC000003E, _numbers(_X86_64)),
    "aarch64": Architecture(0xC00000B7, _numbers(_AARCH64)),
}


@cache
def this_architecture() -> Architecture:
    machine = platform.machine()
    if sys.platform != "linux" or machine not in ARCHITECTURES or sys.maxsize < 2**32:
        raise SandboxError(
            f"the sandbox needs 64-bit Linux on x86_64 or aarch64, not {sys.platform} on {machine}"
        )
    return ARCHITECTURES[machine]


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def syscall(name: str, *args: "int | bytes | ctypes.Array[ctypes.c_char]") -> int:
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = _libc().syscall(ctypes.c_long(this_architecture().numbers[name]), *words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def memory_file(content: bytes = b"") -> int:
    """A file with no name, which can be sealed and is closed by `exec`."""
    file = syscall("memfd_create", b"sandbox", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    try:
        written = 0
        while written < len(content):
            written += os.pwrite(file, memoryview(content)[written:], written)
    except OSError:
        os.close(file)
        raise
    return file
