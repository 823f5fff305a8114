"""The engines, and the policy that they hold.

`engines` speaks each server's dialect. `shared` is what the replicas of a namespace agree on.
`reconcile` runs on one replica at a time, and makes the engines hold the policy. The modules here
run on every replica: they route a batch's generations to the engines that are ready.
"""
