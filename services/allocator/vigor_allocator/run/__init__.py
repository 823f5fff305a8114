"""Runs one batch, on the replica that owns it.

`owner` sets the parts up. `plan_loop` asks the strategy which slots to start. `slots` has the
coroutine that takes each slot from its start to its reward, with a rollout from a `producer`,
or from `episodes` if an agent plays it. `writer` puts all that they do in the journal.
"""
