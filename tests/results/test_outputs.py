"""A file under an output's name is the whole work of an attempt that succeeded, and no other file is lost."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from mulligan.engine.results.files import is_special_file
from support import allocate, logged, until, wait_until

NO_BACKOFF = {"retry": {"backoff": "0s"}}
FAILS_FIRST = '[ "$MULLIGAN_ATTEMPT" != 1 ]'


def test_a_tool_that_skips_what_exists_is_not_given_half_a_file(project, run):
    command = f"[ -e o ] || {{ echo half > o; {FAILS_FIRST}; echo whole >> o; }}"
    project.jobs({"a": {"run": command, "outputs": ["o"]}}, defaults=NO_BACKOFF)
    run()
    assert project.lines("o") == ["half", "whole"]
    assert not project.has(".mulligan-kept")


def test_an_old_file_does_not_pass_for_the_output_and_is_not_lost(project, run):
    project.write("o", "a month old")
    project.jobs({"a": {"run": "touch other", "outputs": ["o"]}}, defaults=NO_BACKOFF)
    run(expect=1)
    assert not project.has("o")
    assert "o -> .mulligan-kept/o.before-1." in run.output.stdout
    project.jobs({"a": {"run": "echo new > o", "outputs": ["o"]}})
    run()
    project("clean")
    assert (project.read("o"), project.kept()) == ("new\n", ["a month old"])


def test_what_a_job_leaves_when_it_gives_up_is_not_under_its_final_name(project, run):
    project.jobs({"a": {"run": "echo most > s.bam; exit 1", "outputs": ["s.bam"], "retry": 0}})
    run(expect=1)
    assert (project.has("s.bam"), project.kept()) == (False, ["most\n"])
    assert "s.bam -> .mulligan-kept/s.bam.partial-1." in project("why", "a").stdout


def test_a_directory_of_a_killed_attempt_does_not_trip_the_retry(project, run):
    command = f"mkdir asm; touch asm/$MULLIGAN_ATTEMPT; {allocate(60)}"
    project.jobs({"a": {"run": command, "outputs": ["asm/"], "resources": {"memory": "50M"}}})
    run()
    assert os.listdir(project.path / "asm") == ["2"]


def test_parents_are_made(project, run):
    project.jobs({"a": {"each": ["x", "y"], "run": 'touch "results/$item/o"', "outputs": ["results/{item}/o"]}})
    run()
    assert project.has("results/y/o")


def test_keep_outputs_lets_a_job_resume_its_own_file(project, run):
    project.write("o", "old\n")
    project.jobs(
        {"a": {"run": f"echo more >> o; {FAILS_FIRST}", "outputs": ["o"], "keep_outputs": True}}, defaults=NO_BACKOFF
    )
    run()
    assert project.lines("o") == ["old", "more", "more"]


def test_cleanup_sees_the_partial_file_before_it_is_set_aside(project, run):
    project.jobs({"a": {"run": "echo half > o; exit 1", "outputs": ["o"], "cleanup": "cp o seen", "retry": 0}})
    run(expect=1)
    assert (project.lines("seen"), project.has("o")) == (["half"], False)


def test_a_result_is_deleted_once_replaced_unless_a_person_has_edited_it(project, run):
    for version in 1, 2:
        project.jobs({"a": {"run": f"echo {version} > o", "outputs": ["o"]}})
        run()
    assert project.kept() == []
    project.write("o", "edited")
    project.jobs({"a": {"run": "echo 3 > o", "outputs": ["o"]}})
    run()
    assert project.kept() == ["edited"]


def test_a_file_that_a_person_wrote_before_the_end_was_seen_is_not_taken_for_the_jobs(project, run):
    project.jobs({"a": {"run": f"{until('go')}; echo 1 > o", "outputs": ["o"]}})
    run("--once")
    project.write("go")
    project.wait_for_rest()
    project.write("o", "edited")
    run()
    project("retry", "--force", "a")
    assert project.kept() == ["edited"]


def test_another_runs_result_is_deleted_only_if_the_new_one_is_the_same(project, run):
    project.jobs({"a": {"run": "mkdir d; echo same > d/f; echo $MULLIGAN_RUN > o", "outputs": ["o", "d"]}})
    run("--name", "monday")
    run("--name", "tuesday")
    assert project.kept() == ["monday\n"]


def test_a_directory_can_be_made_again_after_clean(project, run):
    project.jobs({"a": logged("mkdir d; touch d/f", outputs=["d"])})
    run()
    project("clean")
    assert run() == ["a"]


def test_what_was_set_aside_for_an_attempt_that_never_starts_is_put_back(project, run):
    project.write("o", "old")
    project.jobs({"first": {"run": until("never")}, "a": {"run": "touch o", "outputs": ["o"]}})
    run("--once", "-j", "1")
    assert not project.has("o")
    project("cancel")
    assert (project.read("o"), project.has(".mulligan-kept")) == ("old", False)


def test_an_output_on_another_filesystem_is_set_aside_beside_itself(project, run):
    elsewhere = Path(tempfile.mkdtemp(dir="/dev/shm"))
    try:
        (elsewhere / "o").write_text("old")
        (project.path / "results").symlink_to(elsewhere)
        project.jobs({"a": {"run": "echo new > results/o", "outputs": ["results/o"]}})
        run()
        assert [path.read_text() for path in elsewhere.glob(".mulligan-kept/o.*")] == ["old"]
    finally:
        shutil.rmtree(elsewhere)


def test_a_link_is_set_aside_and_its_target_is_left_alone(project, run):
    project.write("precious", "old")
    (project.path / "o").symlink_to("precious")
    project.jobs({"a": {"run": "echo new > o", "outputs": ["o", "/dev/null"]}})
    run()
    assert (project.read("precious"), project.read("o")) == ("old", "new\n")


def test_dev_stdout_is_left_in_place_although_the_controller_prints_to_a_file(capfd):
    assert os.path.isfile("/dev/stdout"), "capfd should have sent standard output to a file"
    assert is_special_file("/dev/stdout")


def test_a_published_file_or_directory_is_replaced_whole_and_a_persons_file_is_kept(project, run):
    project.write("f", "mine")
    for name in "ab":
        project.jobs({"a": {"run": f'touch "$D/{name}"; echo {name} > "$F"', "outputs": {"D": "d/", "F": "f"}}})
        run()
    assert (os.listdir(project.path / "d"), project.lines("f"), project.kept()) == (["b"], ["b"], ["", "mine"])


def test_rows_can_publish_into_one_directory(project, run):
    project.write("d/notes", "mine")
    for version in "12":
        project.jobs({"a": {"each": ["x", "y"], "run": f'echo {version} > "$D/$item"', "outputs": {"D": "d/"}}})
        run()
    assert [project.read(f"d/{name}") for name in ("notes", "x", "y")] == ["mine", "2\n", "2\n"]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"outputs": ["data/in"], "sources": ["data/in"]}, 'is "data/in", which it reads'),
        ({"outputs": ["data"], "inputs": ["data/in"]}, 'contains "data/in", which it reads'),
        ({"outputs": ["data"], "sources": ["data/*.fq"]}, "which it reads"),
        ({"outputs": ["data/in"], "sources": ["link"]}, "which it reads"),
        ({"outputs": ["{item}"], "each": "data/*"}, "the file of its own row"),
        ({"outputs": ["jobs.yaml"]}, "is the jobs file"),
        ({"outputs": ["."]}, "contains the jobs file"),
        ({"outputs": [".mulligan"]}, "is the state directory"),
        ({"outputs": ["{mulligan.checkpoint}/../../../x", ".mulligan/x"]}, "in the state directory"),
        ({"outputs": ["to-data"]}, "is a link to a directory"),
        ({"outputs": ["same"], "each": ["x", "y"]}, 'is also an output of "a/y"'),
        ({"outputs": ["out"]}, 'contains an output of "other"'),
        ({"outputs": ["./out/../out/o"]}, 'is also an output of "other"'),
        ({"outputs": ["data"]}, 'contents that this job did not make, such as "in"'),
        ({"outputs": ["data/in"], "run": "date >> data/in"}, "appends"),
        (
            {"outputs": ["data/in"], "run": '[ -e "$F" ] || echo head > "$F"; date >>"$F"', "env": {"F": "data/in"}},
            "appends",
        ),
        ({"outputs": ["data/in"], "run": "cd .; date | tee -a ./data/in"}, "appends"),
        ({"outputs": ["data/in"], "run": "./append.sh"}, "appends"),
    ],
)
def test_an_output_that_cannot_safely_be_moved_is_refused_before_anything_runs(project, run, keys, complaint):
    project.write("data/in", "years of history")
    project.write("append.sh", "#!/bin/sh\nlog=data/in\ndate >> $log")
    (project.path / "link").symlink_to("data/in")
    (project.path / "to-data").symlink_to("data")
    project.jobs({"a": logged() | keys, "other": logged(outputs=["out/o"])})
    assert run(expect=2) == []
    for done in run.output, project("check", "jobs.yaml", expect=2):
        assert complaint in done.stderr
        assert "keep_outputs: true" in done.stderr
    assert project.read("data/in") == "years of history"
    assert "no runs" in project("status", expect=2).stderr


def test_a_command_that_empties_its_file_first_may_append_to_it(project, run):
    project.write("o", "old")
    project.jobs({"a": {"run": "echo head > o; echo row >> o", "outputs": ["o"]}})
    run()
    assert project.lines("o") == ["head", "row"]


def test_a_history_that_grows_each_night_loses_nothing(project, run):
    project.write("add.py", "import os; open('hidden', 'a').write(os.environ['MULLIGAN_RUN'])")
    project.jobs({"a": {"run": "python3 add.py", "outputs": ["hidden"]}})
    run("--name", "monday")
    run("--name", "tuesday")
    assert project.kept() == ["monday"]
    project.jobs({"a": {"run": "echo $MULLIGAN_RUN >> shown", "outputs": ["shown"]}})
    run("--name", "wednesday")
    run("--name", "thursday", expect=2)
    assert project.lines("shown") == ["wednesday"]


def test_a_directory_that_filled_during_the_run_fails_only_its_own_job(project, run):
    jobs = {"a": logged("mkdir d; touch d/a"), "b": logged(needs=["a"], outputs=["d"]), "c": logged(needs=["a"])}
    project.jobs(jobs)
    assert run(expect=1) == ["a", "c"]
    assert project.has("d/a")
    assert "keep_outputs" in run.output.stdout


def test_a_later_job_may_add_to_a_directory_but_a_person_s_file_stops_its_rerun(project, run):
    def write(version):
        index = logged("touch d/index", needs=["a"])
        project.jobs({"a": logged(f"mkdir d; echo {version} > d/f", outputs=["d"]), "index": index})

    for version in 1, 2:
        write(version)
        assert run() == ["a", "index"]
    project.write("d/notes", "mine")
    write(3)
    run(expect=2)
    assert project.read("d/notes") == "mine"


@pytest.mark.slow
def test_no_attempt_starts_while_another_runs_attempt_holds_its_output(project, run):
    command = f"echo $MULLIGAN_RUN > o; [ $MULLIGAN_RUN = second ] || {until('go')}; echo $MULLIGAN_RUN >> o"
    project.jobs({"a": {"run": command, "outputs": ["o"]}})
    run("--name", "first", "--once")
    second = project.start("run", "jobs.yaml", "--name", "second")
    assert "holds its output" in second.stderr.readline()
    project.write("go")
    assert second.wait() == 0
    assert (project.lines("o"), project.kept()) == (["second", "second"], ["first\nfirst\n"])


@pytest.mark.slow
def test_two_runs_that_share_an_output_take_turns_and_each_reads_its_own(project):
    make = {"run": "echo $MULLIGAN_RUN | tee -a ran > shared", "outputs": ["shared"]}
    use = {"run": f"touch begun; {until('go')}; cp shared $MULLIGAN_RUN.out", "needs": "make"}
    project.jobs({"make": make, "use": use})
    first = project.start("run", "jobs.yaml", "--name", "first")
    wait_until(lambda: project.has("begun"))
    second = project.start("run", "jobs.yaml", "--name", "second")
    assert 'the run "first" (id:1) wrote its output "shared"' in second.stderr.readline()
    project.write("go")
    assert (first.wait(), second.wait()) == (0, 0)
    assert project.lines("ran") == project.lines("first.out") + project.lines("second.out") == ["first", "second"]


def test_a_job_that_is_renamed_while_it_runs_does_not_start_again(project, run):
    job = {"run": f"echo x >> ran; {until('go')}; touch o", "outputs": ["o"]}
    project.jobs({"old": job})
    run("--once")
    wait_until(lambda: project.has("ran"))
    project.jobs({"new": job})
    run("--once")
    project.write("go")
    run()
    assert (project.lines("ran"), project.states()) == (["x"], {"new": "succeeded"})
    project("logs", "new")


def test_a_job_can_work_in_its_output_directory(project, run):
    project.jobs(
        {
            "a": {
                "each": ["x"],
                "run": f"touch $MULLIGAN_ATTEMPT; {FAILS_FIRST}",
                "workdir": "r/{item}",
                "outputs": ["r/{item}"],
            }
        },
        defaults=NO_BACKOFF,
    )
    run()
    assert os.listdir(project.path / "r/x") == ["2"]


def test_a_directory_that_another_job_made_is_kept_and_not_refused(project, run):
    for name in "old", "new":
        project.jobs({name: {"run": f"mkdir d; echo {name} > d/f", "outputs": ["d"]}})
        run()
    assert project.kept() == ["old\n"]


@pytest.mark.parametrize("source", ["inbox", "inbox/*"])
def test_a_job_that_uses_up_its_sources_runs_once_and_its_result_is_never_deleted(project, run, source):
    project.jobs({"a": logged("cat inbox/* > o; rm inbox/*", sources=[source], outputs=["o"])})
    for name in "first", "second":
        project.write(f"inbox/{name}", name)
        assert run() == ["a"]
    assert (project.read("o"), project.kept()) == ("second", ["first"])


def test_a_result_whose_sources_are_gone_or_that_is_appended_to_is_kept(project, run):
    project.write("raw/a", "a")
    project.write("raw/b", "b")
    gather = logged("cat raw/* > o", sources=["raw"], outputs=["o"])
    project.jobs({"gather": gather, "add": logged("wc -c < o >> history", needs=["gather"], outputs=["history"])})
    run()
    (project.path / "raw/a").unlink()
    run()
    assert project.kept() == ["2\n", "ab"]


def test_a_file_that_a_failed_attempt_only_moved_is_kept(project, run):
    os.utime(project.write("inbox/a", "raw"), (0, 0))
    command = f"mkdir batch; find inbox -type f -exec mv {{}} batch ';'; {FAILS_FIRST}"
    project.jobs({"a": {"run": command, "outputs": ["batch"]}}, defaults=NO_BACKOFF)
    run()
    assert project.kept() == ["raw"]


def test_a_note_that_a_person_left_in_a_directory_while_it_was_being_made_is_kept(project, run):
    project.jobs({"a": {"run": f"mkdir d; touch d/$MULLIGAN_ATTEMPT.pt; {until('go')}", "outputs": ["d"]}})
    controller = project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("d"))
    project.write("d/notes.txt", "mine")
    project.write("go")
    assert controller.wait() == 0
    project("retry", "--force", "a")
    assert project.kept() == ["mine"]


def test_an_output_that_the_locale_cannot_name_is_refused_with_the_fix(project):
    project.jobs({"a": logged(outputs=["é"])})
    env = project.env | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "mulligan", "run", "jobs.yaml"]
    result = subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True)
    assert (result.returncode, project.has("ran")) == (2, False)
    assert "Set LC_ALL=C.UTF-8." in result.stderr
