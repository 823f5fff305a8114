"""Which system calls a program may make, as a BPF filter. Any call not named here fails.

A few calls are put to the supervisor, which counts threads and files where no rlimit can:
`RLIMIT_NPROC` does not bind root, and for anyone else it counts all of that user's processes.
"""

import ctypes
import errno
import fcntl
import struct
from itertools import groupby
from typing import NamedTuple

from vigor_verifier.sandbox.syscalls import Architecture, syscall, this_architecture

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_INSTRUCTION = struct.Struct("HBBI")
_ALL_BITS = 0xFFFFFFFF

ALLOW, ASK, KILL, FAIL = 0x7FFF0000, 0x7FC00000, 0x80000000, 0x00050000
_DENY = FAIL | errno.EPERM
# On "not implemented", libc falls back to an older call, such as `clone` for `clone3`.
_UNKNOWN = FAIL | errno.ENOSYS
_SKIP = FAIL | 0

_SET_FILTER = 1
# Without SPEC_ALLOW, kernels before 5.16 turn on mitigations that slow the program down.
_SPEC_ALLOW, _NEW_LISTENER = 4, 8
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")

_O_ACCMODE, _O_CREAT, _O_TRUNC, _O_TMPFILE = 0o3, 0o100, 0o1000, 0o20000000
_CLONE_THREAD, _CLONE_VFORK = 0x10000, 0x4000
_MAP_SHARED_ANONYMOUS = 0x21
_RLIMIT_CPU = 0
_ARCH_SET_FS = 0x1002
_SOCK_TYPE, _SOCK_STREAM = 0xF, 1
# Duplicate, flags and record locks. The others can aim a signal at another process.
_FCNTL_COMMANDS = (*range(8), 1030)
# TCGETS, FIONREAD, FIONBIO, FIONCLEX and FIOCLEX.
_IOCTL_COMMANDS = (0x5401, 0x541B, 0x5421, 0x5450, 0x5451)

_HARMLESS = """
    read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2
    ftruncate stat fstat lstat newfstatat statx access faccessat faccessat2 readlink readlinkat
    getdents64 getcwd chdir fchdir brk munmap mremap mprotect madvise
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait
    sigaltstack pause alarm getitimer setitimer restart_syscall
    futex set_tid_address set_robust_list rseq sched_yield sched_getaffinity exit exit_group
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage getrlimit
    getpid gettid getppid getuid geteuid getgid getegid uname sysinfo getrandom getcpu
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    sendto recvfrom sendmsg recvmsg getsockname
"""
_SUPERVISED = "execveat kill tgkill mkdir mkdirat rmdir unlink unlinkat rename renameat"
_FORBIDDEN = "socket fork vfork execve chmod fchmod fchmodat utimensat"


class _When(NamedTuple):
    """Gives `action` if the low 32 bits of an argument, under `mask`, are `value`."""

    argument: int
    value: int
    action: int
    mask: int = _ALL_BITS


class _Rule(NamedTuple):
    otherwise: int
    cases: tuple[_When, ...] = ()


def _opening(flags: int) -> _Rule:
    return _Rule(
        ALLOW,
        (
            # Before its version 3, Landlock lets these two truncate a file that is not writable.
            _When(flags, _O_TRUNC, _DENY, mask=_O_ACCMODE | _O_TRUNC),
            _When(flags, _O_ACCMODE, _DENY, mask=_O_ACCMODE),
            # A file with no name could not be counted.
            _When(flags, _O_TMPFILE, FAIL | errno.EOPNOTSUPP, mask=_O_TMPFILE),
            _When(flags, _O_CREAT, ASK, mask=_O_CREAT),
        ),
    )


_RULES = {
    **dict.fromkeys(_HARMLESS.split(), _Rule(ALLOW)),
    **dict.fromkeys(_SUPERVISED.split(), _Rule(ASK)),
    **dict.fromkeys(_FORBIDDEN.split(), _Rule(_DENY)),
    **dict.fromkeys(("fsync", "fdatasync"), _Rule(_SKIP)),
    "open": _opening(flags=1),
    "openat": _opening(flags=2),
    # Threads only. A wait in `vfork` would look like a wait for the disk, and not be charged.
    "clone": _Rule(_DENY, (_When(0, _CLONE_THREAD, ASK, mask=_CLONE_THREAD | _CLONE_VFORK),)),
    # Shared memory outlives a partial unmapping, and so escapes `RLIMIT_AS`.
    "mmap": _Rule(ALLOW, (_When(3, _MAP_SHARED_ANONYMOUS, _DENY, mask=_MAP_SHARED_ANONYMOUS),)),
    "fcntl": _Rule(_DENY, tuple(_When(1, command, ALLOW) for command in _FCNTL_COMMANDS)),
    "ioctl": _Rule(FAIL | errno.ENOTTY, tuple(_When(1, c, ALLOW) for c in _IOCTL_COMMANDS)),
    # Its own limits only. A lowered CPU limit would end it as if it were killed from outside.
    "prlimit64": _Rule(_DENY, (_When(1, _RLIMIT_CPU, _DENY), _When(0, 0, ALLOW))),
    # A new executable sets up its thread-local storage.
    "arch_prctl": _Rule(_UNKNOWN, (_When(0, _ARCH_SET_FS, ALLOW),)),
    # asyncio needs a connected pair. A datagram pair could also send to other sockets.
    "socketpair": _Rule(_DENY, (_When(1, _SOCK_STREAM, ALLOW, mask=_SOCK_TYPE),)),
}


def compile_filter(architecture: Architecture) -> bytes:
    by_number = {n: _RULES[name] for name, n in architecture.numbers.items() if name in _RULES}
    numbers = range(max(by_number) + 2)
    runs = groupby(numbers, lambda number: by_number.get(number, _Rule(_UNKNOWN)))
    return b"".join(
        [
            _instruction(_LOAD, _ARCHITECTURE_AT),
            _instruction(_IF_EQUAL, architecture.audit_id, skip_if_true=1),
            _instruction(_RETURN, KILL),
            _instruction(_LOAD, _NUMBER_AT),
            *_search([(next(run), rule) for rule, run in runs]),
        ]
    )


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return _INSTRUCTION.pack(code, skip_if_true, skip_if_false, value)


def _search(ranges: list[tuple[int, _Rule]]) -> list[bytes]:
    """A binary search, since the kernel tries the filter on every number when it is installed."""
    if len(ranges) == 1:
        return _decide(ranges[0][1])
    middle = len(ranges) // 2
    below, above = _search(ranges[:middle]), _search(ranges[middle:])
    return [_instruction(_IF_AT_LEAST, ranges[middle][0], skip_if_true=len(below)), *below, *above]


def _decide(rule: _Rule) -> list[bytes]:
    code = []
    for case in rule.cases:
        code.append(_instruction(_LOAD, _ARGUMENTS_AT + 8 * case.argument))
        if case.mask != _ALL_BITS:
            code.append(_instruction(_AND, case.mask))
        code.append(_instruction(_IF_EQUAL, case.value, skip_if_false=1))
        code.append(_instruction(_RETURN, case.action))
    return [*code, _instruction(_RETURN, rule.otherwise)]


class Filter:
    def __init__(self) -> None:
        code = compile_filter(this_architecture())
        self._code = ctypes.create_string_buffer(code, len(code))
        length = len(code) // _INSTRUCTION.size
        self._header = struct.pack("HP", length, ctypes.addressof(self._code))

    def enforce(self) -> int:
        """Returns the descriptor on which this process's notifications arrive."""
        return syscall("seccomp", _SET_FILTER, _SPEC_ALLOW | _NEW_LISTENER, self._header)


class Notification(NamedTuple):
    """A call that waits for the supervisor's answer."""

    id: int
    number: int
    first_argument: int


def next_notification(listener: int) -> Notification:
    """This and `respond` raise `FileNotFoundError` if a signal has interrupted the call."""
    buffer = bytearray(_NOTIFICATION.size)
    fcntl.ioctl(listener, _RECEIVE, buffer)
    identifier, _, _, number, _, _, first, *_ = _NOTIFICATION.unpack(buffer)
    return Notification(identifier, number, first & _ALL_BITS)


def respond(listener: int, notification: Notification, error: int) -> None:
    """Fails the call with `error`, or lets it run if that is 0."""
    flags = 0 if error else _CONTINUE
    fcntl.ioctl(listener, _SEND, struct.pack("QqiI", notification.id, 0, -error, flags))
