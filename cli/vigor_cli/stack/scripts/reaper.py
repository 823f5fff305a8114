"""A script that kills the process groups named on its input, once that input ends.

The input ends when the parent does, however it dies. Unlike a parent-death signal, this also
reaches the children that vLLM and SGLang start, and works on macOS.
"""

import contextlib
import os
import signal
import sys

if __name__ == "__main__":
    groups: set[int] = set()
    for line in sys.stdin:
        # `+ID` adds a group, and `-ID` withdraws one that has ended, since ids are reused.
        (groups.add if line[0] == "+" else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
