"""The CPU cost of judging one C++ program on 20 tests, beside plain, unconfined `g++`."""

import resource
import subprocess
import tempfile
from statistics import median

from tests.support.programs import code_verifier

PROGRAMS, ROUNDS = 2, 3
CASES = [{"input": f"3\n{n + 2} {n} {n}\n", "output": f"{n} 2\n"} for n in range(20)]
HEADERS = {
    "bits/stdc++.h": ["bits/stdc++.h"],
    "four usual headers": ["algorithm", "iostream", "map", "vector"],
}
BODY = """
using namespace std;
int main() {
    int n;
    cin >> n;
    vector<long> values(n);
    map<long, int> counts;
    for (auto& value : values) cin >> value, counts[value]++;
    sort(values.begin(), values.end());
    cout << values[0] << " " << counts.size() << endl;
}
"""


def plain_s(source: str, folder: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = ["g++", "-std=gnu++20", "-O2", "-xc++", "-", "-o", f"{folder}/main"]
    subprocess.run(command, input=source, text=True, check=True)
    for case in CASES:
        printed = subprocess.check_output(f"{folder}/main", input=case["input"], text=True)
        assert printed == case["output"]
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    task = {"type": "code", "language": "cpp", "tests": {"style": "stdio", "cases": CASES}}
    with tempfile.TemporaryDirectory() as folder, code_verifier(folder) as verifier:
        _, cpu_s, _ = verifier.timed([{"task": task, "completions": ["int main() {}"] * 2}])
        print(f"the first task, with the precompiled header: {cpu_s:.1f} s")
        for name, headers in HEADERS.items():
            source = "".join(f"#include <{header}>\n" for header in headers) + BODY
            plain, ours = [], []
            for turn in range(ROUNDS):
                plain.append(plain_s(source, folder))
                programs = [f"```cpp\n{source}// {turn} {n}\n```" for n in range(PROGRAMS)]
                (verdicts,), cpu_s, _ = verifier.timed([{"task": task, "completions": programs}])
                assert all(verdict["reward"] == 1 for verdict in verdicts), verdicts
                ours.append(cpu_s / PROGRAMS)
            theirs, here = median(plain), median(ours)
            print(f"{name}: g++ {theirs:.2f} s, verifier {here:.2f} s, ratio {here / theirs:.2f}")


if __name__ == "__main__":
    main()
