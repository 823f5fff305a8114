import pytest
import yaml

from tests.support.deployment import MONITORING, run_tool

RULES = {
    rule["alert"]: rule
    for rule in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
}
# A value a minute for an hour, in promtool's notation.
HEALTHY = {
    'vigor_allocator_engines{state="out"}': "0x60",
    "vigor_allocator_engine_running": "9x60",
    "vigor_allocator_owned_batches": "1x60",
    "vigor_allocator_rollouts_total": "0+100x60",
    "vigor_allocator_groups_total": "0+10x60",
    "vigor_allocator_mixed_groups_total": "0+5x60",
    "vigor_allocator_verifier_failures_total": "3x60",
    'vigor_verifier_verdicts_total{verdict="error"}': "0x60",
    "vigor_allocator_policy_version": "1+1x60",
    "vigor_allocator_engine_policy_version": "0+1x60",
    "vigor_trainer_logprob_gap": "0.01x60",
    "vigor_trainer_step_seconds": "60x60",
    "vigor_trainer_last_step_timestamp_seconds": "0+60x60",
}
IDLE = {"vigor_allocator_engine_running": "0x60", "vigor_allocator_rollouts_total": "7x60"}
STALLED = {"vigor_trainer_last_step_timestamp_seconds": "0x60"}
NEW_RUN = "100+1x54 0+1x5"
CASES = [
    (None, {}),
    (None, IDLE | {"vigor_allocator_owned_batches": "0x60"}),
    (None, STALLED | {"vigor_trainer_step_seconds": "3000x60"}),
    (None, dict.fromkeys([name for name in HEALTHY if "version" in name], NEW_RUN)),
    ("VigorEngineOut", {'vigor_allocator_engines{state="out"}': "0x40 1x20"}),
    ("VigorEnginesIdle", IDLE),
    ("VigorVerifierErrors", {'vigor_verifier_verdicts_total{verdict="error"}': "0+1x60"}),
    ("VigorVerifierErrors", {"vigor_allocator_verifier_failures_total": "0+1x60"}),
    ("VigorStaleWeights", {"vigor_allocator_engine_policy_version": "5x60"}),
    ("VigorLogprobGap", {"vigor_trainer_logprob_gap": "0.3x60"}),
    ("VigorNoMixedGroups", {"vigor_allocator_mixed_groups_total": "4x60"}),
    ("VigorRunStalled", STALLED),
    ("VigorRunStalled", STALLED | {"vigor_trainer_step_seconds": "NaN " * 61}),
]


def test_the_configuration_is_valid():
    assert (
        f"{len(RULES)} rules"
        in run_tool("promtool", "check", "config", MONITORING / "prometheus.yml").stdout
    )


def test_every_alert_has_a_case():
    assert {alert for alert, _ in CASES} == {None, *RULES}


@pytest.mark.parametrize(("firing", "changes"), CASES)
def test_only_the_right_alert_fires(tmp_path, firing, changes):
    def expected(name, rule):
        alert = {"exp_labels": rule["labels"], "exp_annotations": rule["annotations"]}
        return {"eval_time": "1h", "alertname": name, "exp_alerts": [alert] * (name == firing)}

    test = {
        "interval": "1m",
        "input_series": [
            {"series": s, "values": v.strip()} for s, v in (HEALTHY | changes).items()
        ],
        "alert_rule_test": [expected(name, rule) for name, rule in RULES.items()],
    }
    file = tmp_path / "test.yml"
    file.write_text(
        yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [test]})
    )
    assert "SUCCESS" in run_tool("promtool", "test", "rules", file).stdout
