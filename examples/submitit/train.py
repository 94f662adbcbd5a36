"""A submitit program in which one job loses a connection. Only `cluster="mulligan"` differs from the usual."""

import os

import submitit


def train(rate):
    if rate == 0.1 and os.environ["MULLIGAN_ATTEMPT"] == "1":
        raise ConnectionResetError("the data server went away")
    return round(1 - rate, 2)


executor = submitit.AutoExecutor(folder="logs/%j", cluster="mulligan")
executor.update_parameters(timeout_min=5, mem_gb=0.5, slurm_comment="an example")
jobs = executor.map_array(train, [0.01, 0.1])
print([job.result() for job in jobs])
