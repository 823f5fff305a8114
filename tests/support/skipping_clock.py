"""An event loop whose clock is this process's CPU time, plus the waits that it skips.

Servers on its loopback sockets behave as on a core of their own, however busy the machine is, and
an engine's minutes take seconds. Their CPU time still counts in full.
"""

import asyncio
import selectors
import time
from unittest import mock


class _SkipsIdleTime(selectors.DefaultSelector):
    skipped = 0.0

    def select(self, timeout=None):
        if not (ready := super().select(0)) and timeout:
            self.skipped += timeout
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def run_in_executor(self, _, function, *args):
        """In place, or the clock would skip ahead while a thread worked."""

        async def call():
            return function(*args)

        return self.create_task(call())


def run_skipping_idle_time(main):
    selector, epoch = _SkipsIdleTime(), time.time()

    def now():
        return time.process_time() + selector.skipped

    with (
        mock.patch.multiple(time, monotonic=lambda: 1000 + now(), time=lambda: epoch + now()),
        asyncio.Runner(loop_factory=lambda: _Loop(selector)) as runner,
    ):
        return runner.run(main)
