"""The seccomp filter of each architecture, run by a small interpreter on any machine."""

import errno
import os
import re
import struct
from pathlib import Path

import pytest

from vigor_verifier.sandbox.seccomp import ALLOW, ASK, FAIL, KILL, compile_filter
from vigor_verifier.sandbox.syscalls import ARCHITECTURES

HEADERS = {
    "x86_64": "/usr/include/x86_64-linux-gnu/asm/unistd_64.h",
    "aarch64": "/usr/include/asm-generic/unistd.h",
}
DENY, UNKNOWN = FAIL | errno.EPERM, FAIL | errno.ENOSYS


def decide(code, audit_id, number, *args):
    call = struct.pack("IIQ6Q", number, audit_id, 0, *args, *[0] * (6 - len(args)))
    position = value = 0
    while True:
        operation, if_true, if_false, operand = struct.unpack_from("HBBI", code, 8 * position)
        position += 1
        if operation == 0x06:
            return operand
        if operation == 0x20:
            (value,) = struct.unpack_from("I", call, operand)
        elif operation == 0x54:
            value &= operand
        else:
            holds = {0x15: value == operand, 0x35: value >= operand}[operation]
            position += if_true if holds else if_false


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_decisions(machine):
    audit_id, numbers = ARCHITECTURES[machine]
    code = compile_filter(ARCHITECTURES[machine])
    for name, args, action in [
        ("read", (), ALLOW),
        ("futex", (), ALLOW),
        ("socket", (), DENY),
        ("execve", (), DENY),
        ("prctl", (), UNKNOWN),
        ("kill", (), ASK),
        ("clone", (0x1200011,), DENY),
        ("clone", (0x3D0F00,), ASK),
        ("clone", (0x3D4F00,), DENY),
        ("openat", (0, 0, os.O_RDONLY), ALLOW),
        ("openat", (0, 0, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), ASK),
        ("openat", (0, 0, os.O_RDONLY | os.O_TRUNC), DENY),
        ("openat", (0, 0, 3 | os.O_TRUNC), DENY),
        ("prlimit64", (0, 3), ALLOW),
        ("prlimit64", (1234, 3), DENY),
    ]:
        assert decide(code, audit_id, numbers[name], *args) == action, (name, args)
    others = [*set(range(1024)) - set(numbers.values()), 0x40000000 + numbers["read"], 2**32 - 1]
    assert {decide(code, audit_id, number) for number in others} == {UNKNOWN}
    assert decide(code, 0x40000003, numbers["read"]) == KILL


@pytest.mark.parametrize("machine", ARCHITECTURES)
def test_numbers_are_the_kernels(machine):
    if not Path(HEADERS[machine]).exists():
        pytest.skip("the kernel's headers are not installed")
    defined = re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", Path(HEADERS[machine]).read_text())
    kernel = {
        name.replace("fstatat", "newfstatat", name == "fstatat"): int(n) for name, n in defined
    }
    numbers = ARCHITECTURES[machine].numbers
    assert numbers == {name: kernel[name] for name in numbers}
    named_anywhere = {name for other in ARCHITECTURES.values() for name in other.numbers}
    # The generic table lists these for 32-bit machines only.
    assert named_anywhere & set(kernel) - set(numbers) <= {"stat", "lstat"}
