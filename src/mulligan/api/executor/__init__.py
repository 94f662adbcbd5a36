"""`mulligan.Executor`, which runs Python functions as the jobs of a background run.

`pickling` turns a call into bytes and an identity, and `sources` finds the project's code that goes with it. A store of
`stores` gets both to `worker`, which runs on the node, and gets its answer back for `answers` to read.
"""
