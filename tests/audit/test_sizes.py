"""The #SBATCH lines suit the job's layout and its partition. tests/policy/test_advice.py is about their amounts."""

import pytest

from mulligan.backends.slurm.cluster import ClusterInfo
from mulligan.model.resources import HOUR

LARGE = "cpu=1,mem=64G,node=1"


def lines(slurm_history):
    [workload] = slurm_history.audit()["workloads"]
    return [line.removeprefix("#SBATCH ") for line in workload["sbatch"]]


@pytest.fixture
def two_partitions(slurm_history):
    nodes = "NodeName=n1 CPUTot=8 RealMemory=3072 Partitions=cpu\nNodeName=n2 CPUTot=8 RealMemory=99999 Partitions=big"
    partitions = "PartitionName=cpu MaxTime=02:00:00\nPartitionName=big MaxTime=9-00:00:00"
    slurm_history.cluster = ClusterInfo.parse(nodes, partitions, "JobAcctGatherFrequency = energy=5,task=600")


def test_steps_that_ran_together_add_up(slurm_history):
    for _ in range(3):
        at = slurm_history.clock + 60
        halves = [{"MaxRSS": "2G", "End": at + HOUR // 2}, {"MaxRSS": "2G", "Start": at + HOUR // 2}]
        slurm_history.add(AllocTRES=LARGE, steps=[{"MaxRSS": "1G"}, {"MaxRSS": "1G"}, *halves])
    assert lines(slurm_history) == ["--mem=6G"]
    assert "slurmctld did not answer" in slurm_history.run()


def test_a_job_of_many_tasks_is_given_memory_for_each_cpu(slurm_history):
    for _ in range(3):
        steps = [{"MaxRSS": "0"}, {"MaxRSS": "1G", "NTasks": 16, "NNodes": 2}]
        slurm_history.add(AllocTRES="cpu=32,mem=256G,node=2", ReqCPUS=32, steps=steps)
    assert lines(slurm_history) == ["--mem-per-cpu=768M"]


def test_fewer_cpus_come_with_the_memory_that_they_used_to_bring(slurm_history):
    for _ in range(3):
        slurm_history.add(AllocTRES="cpu=16,mem=2G,node=1", ReqCPUS=16)
    assert lines(slurm_history) == ["--ntasks=1", "--cpus-per-task=1", "--mem=2G"]


def test_memory_is_not_lowered_for_a_program_that_lacked_it(slurm_history):
    for _ in range(3):
        slurm_history.add(AllocTRES=LARGE)
    slurm_history.add(state="FAILED", log="MemoryError\n", AllocTRES=LARGE)
    assert lines(slurm_history) == []


@pytest.mark.usefixtures("two_partitions")
@pytest.mark.parametrize(("took", "expected"), [(1700, []), (1900, ["--mem=1536M"])])
def test_a_peak_is_believed_after_three_of_the_sites_samples(slurm_history, took, expected):
    for _ in range(3):
        slurm_history.add(took=took, AllocTRES=LARGE, Timelimit="01:00:00", Partition="big")
    assert lines(slurm_history) == expected


@pytest.mark.usefixtures("two_partitions")
def test_no_line_asks_for_more_than_the_partition_has(slurm_history):
    slurm_history.add(state="OUT_OF_MEMORY")
    slurm_history.add(state="TIMEOUT", took=2 * HOUR + 20, Timelimit="Partition_Limit")
    assert lines(slurm_history) == ["--mem=3G"]
    assert "Use another partition" in slurm_history.run()


@pytest.mark.usefixtures("two_partitions")
def test_the_partition_in_which_it_succeeded_is_named(slurm_history):
    slurm_history.add(state="TIMEOUT", took=2 * HOUR)
    slurm_history.add(took=20 * HOUR, Timelimit="2-00:00:00", Partition="big")
    assert lines(slurm_history) == ["--time=1-06:00:00", "--partition=big"]
