"""The training loop, which runs on rank 0.

`start` builds a run and `training` takes its steps. In a step, `batch_builder` chooses the prompts,
`batches` streams their groups from the allocator, `shared_learner` trains on them on every rank,
and `pushes` sends the engines the new weights. `schedule` says how far the batches run ahead, and
`evaluations` run beside them. `recorder` logs the step, and `checkpointer` saves it when that is
due. `stopping` and `stop_relay` turn signals into a safe stop.
"""
