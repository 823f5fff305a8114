"""What the replicas of a namespace share: the pool, the policy, and who reconciles them."""
