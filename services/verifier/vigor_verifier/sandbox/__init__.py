"""Runs untrusted code in a confined fork of a warm interpreter.

The service holds a `pool` of workers. Each `worker` forks once a run; the fork gives up its rights
(`landlock`, `seccomp`) and runs a Python `program` or a `native` one, while the worker's
`supervisor` watches it. Everything but `pool` runs in the worker, so it imports the standard
library alone.
"""
