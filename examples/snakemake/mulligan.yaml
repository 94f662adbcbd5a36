# Without this file, the jobs would go to Slurm on any machine that has sbatch.
pools:
  here: {backend: local}
