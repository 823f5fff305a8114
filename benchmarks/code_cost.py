"""The CPU cost of one test in the verifier, beside that of a fresh, unconfined subprocess."""

import resource
import subprocess
import sys
import tempfile

from tests.support.programs import ADDITION, ADDS, CodeVerifier, code_verifier

RUNS = 100
ROUNDS = 3
# The modules that verl's wrapper imports, both by name and with a star.
_MODULES = """string re datetime collections heapq bisect copy math random statistics itertools
    functools operator io sys json builtins typing"""
USUAL_IMPORTS = "import traceback\n" + "".join(
    f"from {name} import *\nimport {name}\n" for name in _MODULES.split()
)


def subprocess_ms(source: str) -> float:
    def spent_s() -> float:
        whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        return sum(sum(resource.getrusage(who)[:2]) for who in whose)

    before = spent_s()
    for _ in range(RUNS):
        done = subprocess.run([sys.executable, "-c", source], input=b"1 2\n", capture_output=True)
        assert done.stdout == b"3\n"
    return (spent_s() - before) / RUNS * 1000


def verifier_ms(verifier: CodeVerifier, source: str, turn: int) -> float:
    programs = [f"{source}\n# {turn} {run}" for run in range(4 * RUNS)]
    item = {"task": {"type": "code", "tests": ADDITION}, "completions": programs}
    (verdicts,), cpu_s, _ = verifier.timed([item])
    assert all(verdict["reward"] == 1 for verdict in verdicts)
    return cpu_s / len(programs) * 1000


def main() -> None:
    print(f"CPU ms a test, the median of {ROUNDS} rounds; the verifier's includes its HTTP service")
    print(f"{'program':<16}{'subprocess':>12}{'verifier':>10}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as scratch, code_verifier(scratch) as verifier:
        for name, source in (("usual imports", USUAL_IMPORTS + ADDS), ("no imports", ADDS)):
            rounds = [
                (subprocess_ms(source), verifier_ms(verifier, source, turn))
                for turn in range(ROUNDS)
            ]
            fresh, ours = (sorted(column)[ROUNDS // 2] for column in zip(*rounds, strict=True))
            print(f"{name:<16}{fresh:>12.1f}{ours:>10.1f}{ours / fresh:>8.2f}")


if __name__ == "__main__":
    main()
