"""The executor behind `snakemake --executor mulligan`. Snakemake decides what must run, and mulligan how to retry it.

    executor     hands each of Snakemake's jobs to a background run, and reports its end
    settings     reads the settings file, and turns a rule's resources into a job's keys
    requests     keeps on disk what Snakemake has asked for, until it has recorded the result
    attempt      runs one request, wherever the attempt is placed
    originals    keeps what `update()` outputs held, so that each attempt starts from that
    resuming     lets the same command go on after Snakemake was killed

Nothing here is public. docs/guide/snakemake.md is the guide.
"""
