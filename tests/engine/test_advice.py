import re

from mulligan.diagnosis.classify import ADVICE_BY_CAUSE
from mulligan.diagnosis.matching import load_signatures
from mulligan.engine.advice import advice_for

ALL_ADVICE = [*ADVICE_BY_CAUSE.values(), *filter(None, (signature.advice for signature in load_signatures()))]


def test_advice_for_a_job_from_sbatch_names_no_key_of_a_jobs_file():
    reworded = [advice_for("sbatch", advice) for advice in ALL_ADVICE]
    assert [advice for advice in reworded if re.search(r"`[a-z_]+:`|MULLIGAN_|pool's|^$", advice)] == []
    assert advice_for("sbatch", ADVICE_BY_CAUSE["timeout"]).startswith("Raise `--time`, or save progress")
    assert advice_for("sbatch", ADVICE_BY_CAUSE["error"]) == "Fix the program or its input."


def test_other_jobs_get_their_advice_as_it_is():
    assert [advice_for("slurm", advice) for advice in ALL_ADVICE] == ALL_ADVICE


def test_no_advice_names_a_command_that_a_snakemake_run_must_not_use():
    assert [advice for advice in ALL_ADVICE if "mulligan retry" in advice] == []
