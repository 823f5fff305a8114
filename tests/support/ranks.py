"""Runs a command as several ranks, with the variables that torchrun sets."""

import os
import subprocess
import tempfile

from tests.support.processes import ROOT, free_port, wait_until


def run_ranks(command, size, timeout=400):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        ranks = [
            subprocess.Popen(
                [str(part) for part in command],
                env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                cwd=ROOT,
                stdout=log,
                stderr=log,
            )
            for rank in range(size)
        ]

        def have_ended():
            codes = [rank.poll() for rank in ranks]
            return any(codes) or None not in codes

        try:
            wait_until(have_ended, "the ranks to end", timeout)
        finally:
            for rank in ranks:
                rank.kill()
            codes = [rank.wait(timeout=30) for rank in ranks]
        log.seek(0)
        assert not any(codes), log.read()
