"""`vigor sample`: rollouts for every training row, with no training.

`goal` turns the flags into a strategy, and `basis` records what else the results depend on.
`sampler` sends the rows through `open_batches`, `results` turns each group into a line, and `store`
writes the lines in order and remembers how far it has come. `summary` and `fine_tuning` come last.
"""
