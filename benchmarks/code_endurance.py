"""What a verifier holds before and after a thousand endless, greedy or forking programs."""

import collections
import tempfile

from tests.support.programs import ADDS, UNRULY, code_verifier, unruly_programs

COUNT = 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, code_verifier(scratch) as verifier:
        verifier.judge([f"{ADDS}  # before {n}" for n in range(20)])
        before, pids = verifier.footprint(), {worker.pid for worker in verifier.workers()}
        verdicts = verifier.judge(unruly_programs(COUNT), time_limit_s=0.25, memory_limit_mb=64)
        after = verifier.footprint()
        right = verifier.judge([f"{ADDS}  # after {n}" for n in range(100)])
        replaced = len(pids - {worker.pid for worker in verifier.workers()})

    for index, kind in enumerate(UNRULY):
        found = verdicts[index :: len(UNRULY)]
        tally = collections.Counter((v["status"], v["reward"], v["detail"]) for v in found)
        for (status, reward, detail), count in tally.items():
            print(f"{kind:<20}{count:>5}  {status}  {reward}  {detail}")
    print(f"\n{'':<16}{'before':>8}{'after':>8}")
    for name in before:
        print(f"{name:<16}{before[name]:>8}{after[name]:>8}")
    print(f"\nworkers replaced: {replaced}")
    print(f"right programs passed afterwards: {sum(v['reward'] == 1 for v in right)} of 100")


if __name__ == "__main__":
    main()
