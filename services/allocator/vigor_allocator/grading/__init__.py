"""Gets each rollout its reward.

`grader` decides where a reward comes from, and retries. `calls` gathers completions into calls,
which `verifiers` sends. `caller` waits for the rewards that a batch's caller gives.
`functions` and `threshold` watch for rewards that never work, or never count as correct.
"""
