"""Finds g++, learns the commands that it would run, and precompiles `bits/stdc++.h`.

This runs outside the sandbox, and so never sees a program.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import shlex
import shutil
import signal
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from dataclasses import dataclass
from pathlib import Path

from vigor_verifier.sandbox import scratch
from vigor_verifier.sandbox.pool import make_scratch_folder
from vigor_verifier.sandbox.protocol import SandboxError, SandboxSetupError
from vigor_verifier.sandbox.syscalls import memory_file

Command = tuple[str, ...]

STANDARD = "-std=gnu++20"
# Contest programs read files unless ONLINE_JUDGE is defined.
_FLAGS = (STANDARD, "-O2", "-DONLINE_JUDGE", "-pthread", "-w", "-fmax-errors=1")
_STDIN, _STDOUT = "/proc/self/fd/0", "/proc/self/fd/1"
_PRECOMPILED = "#include <bits/stdc++.h>\n"
_LIBRARIES = ("libc.so.6", "libstdc++.so", "libgcc_s.so.1", "libgcc.a", "crt1.o")
_TIMEOUT_S = 300
# Some builds of Python lack these constants.
_F_ADD_SEALS, _ALL_SEALS = 1033, 0b1111


@dataclass(frozen=True)
class Toolchain:
    """Each command reads standard input and writes standard output, in a single process."""

    compile: Command
    assemble: Command
    link: Command
    tool_paths: tuple[str, ...]
    """What those may read: themselves, the system's headers, and its libraries."""
    library_paths: tuple[str, ...]
    """What a compiled program may read."""
    header: int
    """A sealed file in memory that holds the precompiled header."""


async def find_toolchain(scratch_root: Path | None) -> Toolchain:
    if not (driver := shutil.which("g++")):
        raise SandboxSetupError("the verifier has no g++ on its PATH; install it")
    folder = make_scratch_folder(scratch_root)
    try:
        return await _Driver(driver, folder).toolchain()
    except (LookupError, ValueError):
        raise SandboxSetupError(f"{driver} does not describe its steps as GCC does") from None
    except (OSError, TimeoutError) as error:
        raise SandboxError(f"cannot run {driver}: {error or 'it took too long'}") from None
    finally:
        scratch.remove(folder)


class _Driver:
    def __init__(self, path: str, folder: str) -> None:
        self._path = path
        self._env = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C", "TMPDIR": folder}

    async def toolchain(self) -> Toolchain:
        compiler = await self._step("-S", "-xc++", "-", "-I.", "-o", "-")
        assembler = await self._step("-c", "-xassembler", "-", "-o", _STDOUT)
        # Without the plugin and `collect2`, which would start further processes.
        _, *linking = await self._step("-fno-use-linker-plugin", "-s", _STDIN, "-o", _STDOUT)
        linker = (_installed((await self._ask("-print-prog-name=ld")).strip()), *linking)
        listing = await self._ask("-E", "-v", "-xc++", "-", "-o", os.devnull)
        headers = listing.split("<...> search starts here:")[1].split("End of search list")[0]
        found = [Path((await self._ask(f"-print-file-name={name}")).strip()) for name in _LIBRARIES]
        # For a file that it lacks, g++ prints the bare name, whose folder would be the service's.
        libraries = [str(file.resolve().parent) for file in found if file.is_absolute()]
        tools = [compiler[0], assembler[0], linker[0]]
        library_paths = tuple(dict.fromkeys(libraries))
        tool_paths = (*tools, *map(str.strip, headers.strip().splitlines()), *library_paths)
        header = await self._precompile()
        return Toolchain(compiler, assembler, linker, tool_paths, library_paths, header)

    async def _step(self, *arguments: str) -> Command:
        """With `-###`, the driver prints each command on an indented line, and runs none."""
        (line,) = re.findall(r"(?m)^ (\S.*)", await self._ask("-###", *arguments))
        tool, *rest = shlex.split(line)
        return _installed(tool), *rest

    async def _precompile(self) -> int:
        header = memory_file()
        try:
            target = f"/proc/self/fd/{header}"
            source = Path(self._env["TMPDIR"], "all.h")
            source.write_text(_PRECOMPILED)
            await self._ask("-xc++-header", str(source), "-o", target, files=(header,))
            # Every compilation reads it, so none may change it.
            fcntl.fcntl(header, _F_ADD_SEALS, _ALL_SEALS)
        except BaseException:
            os.close(header)
            raise
        return header

    async def _ask(self, *arguments: str, files: tuple[int, ...] = ()) -> str:
        process = await asyncio.create_subprocess_exec(
            *(self._path, *_FLAGS, *arguments),
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=STDOUT,
            env=self._env,
            pass_fds=files,
            start_new_session=True,
        )
        try:
            said, _ = await asyncio.wait_for(process.communicate(), _TIMEOUT_S)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        text = said.decode(errors="replace")
        if process.returncode:
            raise SandboxSetupError(f"{self._path} failed: {text.strip()[-300:]}")
        return text


def _installed(tool: str) -> str:
    if not (path := shutil.which(tool)):
        raise SandboxSetupError(f"g++ needs {tool}, which is not installed")
    return path
