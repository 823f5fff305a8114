"""The short form of `benchmarks.allocator_faults`: each kind of fault once."""

from tests.support.fake_verifier import fake_verifier_process
from tests.support.fault_run import AT_ONCE, FAULTS, fault_run


def test_every_batch_equals_its_undisturbed_twin(tmp_path):
    batches = AT_ONCE * len(FAULTS)
    counts = fault_run(batches, 0, tmp_path, fake_verifier_process)
    assert (counts["batches"], counts["changed"], counts["internal errors"]) == (batches, 0, 0)
    assert counts["takeovers"] > 0 and counts["cut by a push"] > 0 == counts["wrong versions"]
    assert counts["episodes"] > 0
