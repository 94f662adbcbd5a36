"""Taking jobs that are already in Slurm's queue into a run, for `mulligan sbatch` and `mulligan adopt`.

`inbox` finds the jobs that `mulligan sbatch` has submitted, and `selection` those that `adopt` means. `jobs` describes
each as a job of a run, `intake` adds it to the state directory's one run of such jobs, and `serving` drives that run.
`parked` finds the jobs that have given up and are still in the queue.
"""
