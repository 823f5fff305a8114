"""The means of the reward's parts in a step's metrics."""

from tests.support.written_runs import WrittenRun, group, rollout


def test_a_part_that_a_rollout_lacks_counts_as_0_only_in_the_sources_that_have_it(tmp_path):
    def earning(name, *parts):
        rollouts = [rollout(n, "reply", False, rewards=each) for n, each in enumerate(parts)]
        return group(name, "prompt", rollouts), None

    groups = [
        earning("game-1", {"won": 1}, {"moves": -2}),
        earning("game-2", {"moves": -2}, {}),
        earning("math-1", {"correct": 1}, {"correct": 0}),
    ]
    line = WrittenRun(tmp_path / "run").add_step(groups, source_of=lambda name: name[:4])
    assert line["rewards"] == {"correct": 0.5, "moves": -1, "won": 0.25}
