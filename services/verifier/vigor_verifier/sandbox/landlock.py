"""Which files a program may open: Python's own to read, and its scratch folder to write.

Version 1 of Landlock (Linux 5.13) is enough. What later versions add, `seccomp` also denies.
"""

import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from vigor_verifier.sandbox.protocol import SandboxError
from vigor_verifier.sandbox.syscalls import syscall

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_REMOVE_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_FILE = 1 << 4, 1 << 5, 1 << 7, 1 << 8
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_READ = _READ_FILE | _READ_DIR
_EDIT = _WRITE_FILE | _TRUNCATE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER
_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15}
_ASK_VERSION = 1
_PATH_BENEATH = 1


def build_ruleset(scratch: str, native_paths: tuple[str, ...] | None) -> int:
    """A descriptor for `enforce`.

    Python may read the folders of `sys.path`. An executable gets `native_paths` in their place.
    """
    handled = (1 << _RIGHTS_BY_VERSION[min(_version(), 3)]) - 1
    ruleset = syscall("landlock_create_ruleset", struct.pack("Q", handled), 8, 0)
    for path, rights in _grants(scratch, native_paths):
        try:
            target = os.open(path, os.O_PATH)
        except (FileNotFoundError, PermissionError):
            continue
        if not Path(path).is_dir():
            rights &= _EXECUTE | _READ_FILE | _WRITE_FILE
        rule = struct.pack("=Qi", rights & handled, target)
        syscall("landlock_add_rule", ruleset, _PATH_BENEATH, rule, 0)
        os.close(target)
    return ruleset


def enforce(ruleset: int) -> None:
    syscall("landlock_restrict_self", ruleset, 0)


def _version() -> int:
    try:
        return syscall("landlock_create_ruleset", 0, 0, _ASK_VERSION)
    except OSError as error:
        raise SandboxError(
            f"Landlock is unavailable ({error.strerror}); it needs Linux 5.13 or later with "
            "`landlock` among its security modules, and a container profile that allows it"
        ) from None


def _grants(scratch: str, native_paths: tuple[str, ...] | None) -> Iterator[tuple[str, int]]:
    yield scratch, _READ | _EDIT
    yield os.devnull, _READ_FILE | _WRITE_FILE
    for path in ("/dev/urandom", "/usr/share/zoneinfo", "/etc/ld.so.cache"):
        yield path, _READ
    if native_paths is not None:
        yield from ((path, _READ_FILE | _EXECUTE) for path in native_paths)
        return
    for path in sys.path:
        yield path, _READ
    # Extension modules load shared libraries: the system's, or those of a conda environment.
    for path in (f"{sys.base_prefix}/lib", *_library_folders()):
        yield path, _READ_FILE


def _library_folders() -> set[str]:
    mappings = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    files = {Path(line.split(maxsplit=5)[-1]) for line in mappings}
    return {str(file.parent) for file in files if file.match("lib*.so*")}
