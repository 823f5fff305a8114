# `namespace` is the label that Prometheus adds on Kubernetes. Under Compose it is simply absent.
groups:
  - name: vigor
    rules:
      - alert: VigorEngineOut
        expr: max by (namespace) (vigor_allocator_engines{state="out"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An engine is out of the pool. GET /v1/engines gives the reason.

      - alert: VigorEnginesIdle
        expr: >
          sum by (namespace) (max_over_time(vigor_allocator_engine_running[5m])) == 0
          and sum by (namespace) (min_over_time(vigor_allocator_owned_batches[5m])) > 0
          unless sum by (namespace) (increase(vigor_allocator_rollouts_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A batch is open, and no engine works. Its progress says what it waits for.

      - alert: VigorVerifierErrors
        expr: >
          sum by (namespace) (rate(vigor_verifier_verdicts_total{verdict="error"}[5m])) > 0
          or sum by (namespace) (rate(vigor_allocator_verifier_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Verifier calls keep failing. They are retried, so batches slow down or wait.

      - alert: VigorStaleWeights
        expr: >
          min by (namespace) (vigor_allocator_engine_policy_version >= 0)
          < max by (namespace) (vigor_allocator_policy_version offset 10m)
          and max by (namespace) (resets(vigor_allocator_policy_version[15m])) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: An engine lacks a policy version that was set ten minutes ago.

      - alert: VigorLogprobGap
        expr: vigor_trainer_logprob_gap > 0.1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The engines and the trainer disagree about the rollouts' probabilities.

      - alert: VigorNoMixedGroups
        expr: >
          sum by (namespace) (increase(vigor_allocator_mixed_groups_total[30m])) == 0
          and sum by (namespace) (increase(vigor_allocator_groups_total[30m])) > 100
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No group has had differing rewards for half an hour, so nothing is learned.

      - alert: VigorRunStalled
        expr: >
          time() - vigor_trainer_last_step_timestamp_seconds > 1800
          unless time() - vigor_trainer_last_step_timestamp_seconds < 3 * vigor_trainer_step_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No step has ended for half an hour, and for three times the last step's length.
