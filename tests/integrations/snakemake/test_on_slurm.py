import pytest

from support import until, wait_until

pytestmark = pytest.mark.slurm

RULES = f"""
    rule all:
        input: "slow", "hungry", "displaced", "buggy"
    rule slow:
        output: "slow"
        resources: runtime=1, slurm_partition="bigmem", mem_mb=300
        shell: "echo slow >> ran; [ {{resources.runtime}} -gt 1 ] || sleep 600; echo {{resources.runtime}} > slow"
    rule hungry:
        output: "hungry"
        resources: mem_mb=300, slurm_partition="bigmem"
        run:
            print(len(b"x" * (350 << 20)))
            Path("hungry").write_text(str(resources.mem_mb))
    rule displaced:
        output: "displaced"
        resources: mem_mb=300, slurm_partition="spot"
        shell: "echo part > displaced; echo $SLURMD_NODENAME >> nodes; {until("go")}; echo whole >> displaced"
    rule buggy:
        output: "buggy"
        log: "buggy.log"
        resources: mem_mb=300, slurm_partition="bigmem"
        shell: "echo 'IndexError: list index out of range' > {{log}}; false --on-error OutOfMemoryError"
    """


def test_each_failure_gets_its_cure_with_no_settings_even_if_snakemake_is_killed(project, slurm, snakemake):
    """It is one test, since Slurm's shortest time limit takes over a minute to strike."""
    (project.path / "mulligan.yaml").unlink()
    project.write("Snakefile", RULES)
    first = snakemake.start("--keep-going")
    wait_until(lambda: project.has("ran") and project.has("nodes"))
    first.kill()
    first.wait()

    second = snakemake.start("--keep-going")
    wait_until(lambda: "Picking up displaced" in second.output())
    slurm.preempt(project.lines("nodes")[0])
    wait_until(lambda: len(project.lines("nodes")) == 2)
    project.write("go")
    output = snakemake.finish(second, expect=1)

    assert project.history("slow", "cause") == ["timeout", None]
    assert project.history("hungry", "cause") == ["memory", None]
    assert project.history("displaced", "cause") == ["preempted", None]
    assert project.history("buggy", "evidence") == ["IndexError: list index out of range"] * 2
    assert project.sizes("buggy", "memory") == [300 << 20] * 2
    assert project("why", "buggy").stdout in output
    assert [project.lines(name) for name in ("slow", "hungry", "displaced")] == [["2"], ["600"], ["part", "whole"]]
    assert project.lines("ran") == ["slow", "slow"]
    wait_until(lambda: len(slurm.started(project)) == 8)  # Accounting lags.
