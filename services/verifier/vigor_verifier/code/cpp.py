"""Compiles C++ in the sandbox. The compiler, assembler and linker are confined as programs are."""

import asyncio
import os
import re
import signal
from pathlib import Path

from vigor_verifier.code.toolchain import STANDARD, Command, Toolchain, find_toolchain
from vigor_verifier.sandbox.pool import RunOutput, SandboxPool, SandboxWorker
from vigor_verifier.sandbox.protocol import (
    MAX_FILE_BYTES,
    MB,
    Limits,
    NativeProgram,
    SandboxError,
    SandboxSetupError,
)

_TOOL_LIMITS = Limits(time_s=20, memory_bytes=2048 * MB, output_bytes=MAX_FILE_BYTES)
# The compiler looks for a precompiled header in each folder of its path, which starts with ".".
_HEADER_LINK = "bits/stdc++.h.gch"
_OLDER_STANDARD = "-std=gnu++17"
_FIRST_ERROR = re.compile(r"(?im)^.*?(?:error: |undefined reference|multiple definition).*")
_SELF_TEST = """
#include <cstdio>
int main() { std::printf(std::fopen("/proc/self/status", "r") ? "allowed" : "denied"); }
"""


class CompileError(Exception):
    """The program is at fault."""


class CppCompiler:
    """Sets itself up at the first C++ task, which takes seconds."""

    def __init__(self, pool: SandboxPool, scratch_root: Path | None) -> None:
        self._pool, self._scratch_root = pool, scratch_root
        self._setup: asyncio.Task[Toolchain] | None = None

    async def toolchain(self) -> Toolchain:
        """After a failure the next call tries again, since g++ may have been installed by then."""
        setup = self._setup = self._setup or asyncio.create_task(self._set_up())
        try:
            return await asyncio.shield(setup)
        except SandboxError as error:
            self._setup = None if self._setup is setup else self._setup
            raise type(error)(f"C++ tasks are refused: {error}") from None

    async def close(self) -> None:
        if self._setup:
            self._setup.cancel()
            (found,) = await asyncio.gather(self._setup, return_exceptions=True)
            if isinstance(found, Toolchain):
                os.close(found.header)

    async def _set_up(self) -> Toolchain:
        toolchain = await find_toolchain(self._scratch_root)
        try:
            async with self._pool.borrow() as worker:
                await _self_test(toolchain, worker)
        except BaseException:
            os.close(toolchain.header)
            raise
        return toolchain


async def _self_test(toolchain: Toolchain, worker: SandboxWorker) -> None:
    try:
        outcome = await worker.run(await build(toolchain, worker, _SELF_TEST), _TOOL_LIMITS)
    except CompileError as error:
        raise SandboxSetupError(f"g++ does not work in the sandbox ({error})") from None
    if outcome.stdout != b"denied":
        cause = outcome.report[1:].decode(errors="replace") or outcome.ending
        raise SandboxSetupError(f"a compiled program failed the sandbox's self-test ({cause})")


async def build(toolchain: Toolchain, worker: SandboxWorker, source: str) -> NativeProgram:
    async def run(command: Command, given: bytes, has_header: bool = False) -> bytes:
        header = (_HEADER_LINK, toolchain.header) if has_header else None
        tool = NativeProgram(command, toolchain.tool_paths, keep_stderr=True, attachment=header)
        return _product(await worker.run(tool, _TOOL_LIMITS, given))

    text = source.encode(errors="replace")
    try:
        assembly = await run(toolchain.compile, text, has_header=True)
    except CompileError as error:
        # C++20 adds names to `std`, such as `numbers`, that a right C++17 program may use.
        if "is ambiguous" not in str(error):
            raise
        older = tuple(_OLDER_STANDARD if word == STANDARD else word for word in toolchain.compile)
        assembly = await run(older, text)
    image = await run(toolchain.link, await run(toolchain.assemble, assembly))
    return NativeProgram(("main",), toolchain.library_paths, image)


def _product(outcome: RunOutput) -> bytes:
    ending = outcome.ending
    if outcome.report:
        raise SandboxError(f"cannot start the compiler: {outcome.report[1:].decode()}")
    if ending.cause != "exit":
        raise CompileError(f"the compiler passed its {ending.cause} limit")
    if ending.exit_code < 0:
        raise CompileError(f"the compiler was killed: {signal.strsignal(-ending.exit_code)}")
    if ending.exit_code or not outcome.stdout:
        said = outcome.stderr[:MB].decode(errors="replace").strip()
        first = found[0] if (found := _FIRST_ERROR.search(said)) else said
        raise CompileError(first.replace("<stdin>", "main.cpp")[:400])
    return outcome.stdout
