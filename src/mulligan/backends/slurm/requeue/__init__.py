"""The backend behind `mulligan sbatch` and `mulligan adopt`, whose jobs were submitted before mulligan heard of them.

Each attempt is one run of the same Slurm job. A retry requeues the job, so it keeps its id, script and environment, and
Slurm itself sees that two attempts never overlap. Slurm also keeps the dependencies.

Each `poll` starts from the `queue` and from the journal of `tasks`, so a controller can die anywhere. `observing`
reports what the jobs have done, from their `runs` and `logs`. `reconciling` then makes the `edits` that bring the queue
into line with the ledger. `dependants` watches the jobs that wait for ours, by the rules in `dependencies`.
"""
