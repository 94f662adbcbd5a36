"""Submitting a job as sbatch would, inside a wrapper that holds it when it fails.

`arguments` finds the script on sbatch's command line, and `options` reads mulligan's own settings. `wrapper` builds the
script that is really submitted, and `submissions` has the files through which it and the controller talk. `real` finds
Slurm's own programs, and `controller_lock` starts the controller. `mulligan sbatch` must return at once, so none of
these imports more than it must.

The rest is elsewhere: `adoption` adds the jobs to a run, and `backends.slurm.requeue` follows and requeues them.
"""
