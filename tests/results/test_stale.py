"""Stale work runs again, and nothing else does."""

import json
import os
import shutil

import pytest

from support import logged, until, wait_until


def chain(project, a=None, b=None, **top):
    a = logged("cat in > a.out", outputs=["a.out"], sources=["in"]) | (a or {})
    b = logged("cat a.out > b.out", needs=["a"], outputs=["b.out"], sources=["a.out"]) | (b or {})
    project.jobs({"a": a, "b": b, "other": logged()}, **top)


@pytest.fixture
def finished(project, run):
    project.write("in", "one")
    chain(project)
    assert run() == ["a", "b", "other"]


def would_run(project):
    jobs = json.loads(project("check", "jobs.yaml", "--json").stdout)["jobs"]
    return {job["name"]: job["reason"] for job in jobs if job["would_run"]}


@pytest.mark.parametrize("edit", [logged("cat in in > a.out"), {"env": {"X": "1"}}, {"workdir": "sub/.."}])
def test_an_edited_job_runs_again_before_what_needs_it(project, run, finished, edit):
    project.write("sub/file")
    chain(project, edit)
    assert would_run(project) == {"a": "its command has changed", "b": '"a" runs again'}
    assert run() == ["a", "b"]
    assert "Running again a: its command has changed" in run.output.stderr
    assert "run again, since its command has changed" in project("why", "a").stdout
    assert (run(), would_run(project)) == ([], {})


def test_a_replaced_source_runs_it_again_even_with_the_same_size_and_time(project, run, finished):
    status = (project.path / "in").stat()
    os.utime(project.write("in", "two"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert would_run(project)["a"] == '"in" has changed'
    assert run() == ["a", "b"]
    assert project.read("b.out") == "two"
    assert len(set(project.history("a", "version"))) == 2


def test_nothing_runs_again_for_a_touch_a_size_a_pool_a_budget_or_a_copy(project, run, finished):
    project.write("in", "one")
    edits = {"resources": {"memory": "1G", "time": "1h"}, "retry": 5, "cleanup": "true"}
    chain(project, edits, pools={"elsewhere": {"max_running": 1}})
    assert run() == []
    shutil.copytree(project.path, project.path.with_name("copy"), copy_function=shutil.copy)
    project("run", "../copy/jobs.yaml")
    assert len(project.lines("../copy/ran")) == 3


def test_a_deleted_final_output_is_made_again_but_not_by_cron(project, run, cron, finished):
    (project.path / "b.out").unlink()
    assert cron(calls=2) == []
    assert run() == ["b"]


def test_a_deleted_intermediate_file_is_made_again_only_when_it_is_needed(project, run, cron, finished):
    (project.path / "a.out").unlink()
    assert run() == []
    chain(project, b={"env": {"X": "1"}})
    assert cron() == ["a", "b"]


def test_a_file_deleted_from_a_directory_makes_it_again(project, run):
    project.jobs({"a": logged("mkdir d; touch d/1 d/2", outputs=["d"])})
    run()
    (project.path / "d/2").unlink()
    assert (run(), project.kept()) == (["a"], [])


def test_an_output_that_another_run_wrote_is_made_again(project, run):
    project.jobs({"a": logged("echo $MULLIGAN_RUN > o", outputs=["o"])})
    for name in "xyxyxy":
        assert run("--name", name) == ["a"]
        assert project.lines("o") == [name]


@pytest.mark.parametrize(
    "job",
    [
        {"script": "s.sh"},
        {"run": "./s.sh"},
        {"run": ["./s.sh"]},
        {"run": "set -u\n# it's a comment\nX=1 nice -n 5 bash -x s.sh | cat"},
        {"run": "cd sub && ../s.sh"},
        {"run": 'sh "$PWD/$NAME.sh"', "env": {"NAME": "s"}},
        {"run": "sh sub/outer.sh"},
        {"run": ["sh", "-c", "true; ./s.sh"]},
        {"run": 'sh "$IN"', "inputs": {"IN": "s.sh"}},
        {"run": "sh < s.sh", "sources": ["*.sh"]},
        {"run": "sh < s.sh", "sources": ["."], "outputs": ["ran"], "keep_outputs": True},
    ],
)
def test_an_edited_program_or_input_runs_it_again(project, run, job):
    project.write("sub/outer.sh", '. "$(dirname "$0")/../s.sh"')
    project.jobs({"a": job})
    for version in "112":
        project.write("s.sh", f'#!/bin/sh\necho {version} >> "{project.path}/ran"')
        run()
    assert project.lines("ran") == ["1", "2"]


def test_the_program_of_a_table_on_the_command_line_counts_too(project):
    for version in "112":
        project.write("s.sh", f"#!/bin/sh\necho {version}$1 >> ran")
        project("run", "--each", "1..1", "--", "./s.sh", "{item}")
    assert project.lines("ran") == ["11", "21"]


def test_a_file_added_to_or_taken_from_a_glob_of_sources_runs_it_again(project, run):
    project.write("data/[a] x/1.txt")
    project.jobs({"a": logged(each=["[a] x"], sources=["data/{item}/*.txt"])})
    run()
    project.write("data/[a] x/2.txt")
    assert run() == ["a/[a] x"]
    (project.path / "data/[a] x/1.txt").unlink()
    assert (run(), run()) == (["a/[a] x"], [])


def test_a_source_that_matches_nothing_is_pointed_out(project, run):
    project.jobs({"first": logged(), "a": logged(sources=["ref.fz"], needs=["first"])})
    run()
    assert '"ref.fz", which matches no file' in run.output.stderr


def test_rows_that_come_and_go_run_the_merge_and_what_follows_it(project, run):
    def write(rows):
        work = logged('echo $item > "out/$item/o"', each=rows, outputs=["out/{item}/o"])
        merge = logged("find out -type f | sort | xargs cat > all", needs=["work"], outputs=["all"])
        project.jobs({"work": work, "merge": merge, "plot": logged(needs=["merge"])})

    write(["x"])
    run()
    write(["x", "y"])
    assert run() == ["merge", "plot", "work/y"]
    write(["y"])
    assert run() == ["merge", "plot"]
    assert (project.lines("all"), project.kept(), project.has("out/x")) == (["y"], ["x\n"], False)
    assert "its row has left the table" in run.output.stdout
    write(["x", "y"])
    assert run() == ["merge", "plot"]
    assert (project.lines("all"), project.kept()) == (["x", "y"], [])


def test_a_removed_rows_output_stays_if_nothing_gathers_its_table(project, run):
    for rows in ["x"], ["y"]:
        project.jobs({"work": logged('touch "$item"', each=rows, outputs=["{item}"])})
        run()
    assert project.has("x")


def test_a_report_runs_again_when_a_failed_row_or_what_it_blocked_is_retried(project, run):
    jobs = {"a": logged("test -e fixed", retry=0), "b": logged(needs=["a"]), "report": logged(after_any=["b"])}
    project.jobs(jobs | {"mail": logged(needs=["report"])})
    assert run(expect=1) == ["a", "mail", "report"]
    assert run(expect=1) == []
    project.write("fixed")
    project("retry")
    assert project.lines("ran")[3:] == ["a", "b", "report", "mail"]


def test_a_job_that_gave_up_runs_again_once_its_input_or_its_parent_is_fixed(project, run):
    project.write("in", "bad")
    chain(project, b=logged("grep good a.out > b.out", retry=1))
    run(expect=1)
    assert run(expect=1) == []
    project.write("in", "good")
    assert run() == ["a", "b"]


@pytest.mark.parametrize("keys", [{"rerun": False}, {"retry": 0}])
@pytest.mark.parametrize(("command", "rerun"), [(["accept"], []), (["retry", "--force"], ["a", "b"])])
def test_a_job_with_side_effects_stays_stale_until_a_person_decides(project, run, finished, keys, command, rerun):
    project.write("in", "two")
    chain(project, keys, b={"env": {"X": "1"}})
    assert "would not succeed" in project("check", "jobs.yaml").stdout
    assert run(expect=1) == []
    assert '"in" has changed' in run.output.stdout
    assert project.job("a")["stale"]
    project(*command)
    run()
    assert project.lines("ran")[3:] == rerun
    assert project.status()["state"] == "succeeded"


def test_accept_takes_a_stale_result_without_running_what_follows(project, run, finished):
    chain(project, {"env": {"HARMLESS": "1"}})
    assert "Accepted 1 job" in project("accept", "a").stdout
    assert run() == []


def test_accept_takes_a_result_that_was_made_by_hand(project, run):
    chain(project, logged("exit 1", retry=0))
    run(expect=1)
    assert '"a.out" does not exist' in project("accept", "a", expect=2).stderr
    project.write("a.out", "by hand")
    project("accept")
    assert (run(), project.read("b.out")) == (["b"], "by hand")
    project("retry", "--force", "a", expect=1)
    assert project.kept() == ["by hand"]


def test_accept_takes_the_results_of_work_done_before_the_first_run(project, run):
    for name in "in", "a.out":
        project.write(name)
    chain(project)
    project("accept", "--run", "jobs.yaml")
    assert run() == ["b", "other"]


def test_accept_brings_back_the_result_that_a_failed_rerun_set_aside(project, run, finished):
    chain(project, logged("echo half > a.out; exit 1", retry=1))
    run(expect=1)
    project("accept", "a")
    assert project.read("a.out") == "one"


def test_check_changes_nothing(project, finished):
    def everything():
        return {path: path.read_bytes() for path in project.path.rglob("*") if path.is_file()}

    project.write("in", "two")
    before = everything()
    assert 'Would run now: 2 jobs\n  a: "in" has changed\n  b: "a" runs again' in project("check", "jobs.yaml").stdout
    assert everything() == before


def test_a_checkpoint_is_resumed_only_by_the_version_that_wrote_it(project, run):
    def write(rate, memory):
        command = 'ls "$MULLIGAN_CHECKPOINT" >> ran; touch "$MULLIGAN_CHECKPOINT/$RATE"; exit 1'
        job = {"run": command, "env": {"RATE": rate}, "sources": ["in"], "resources": {"memory": memory}}
        project.jobs({"a": job | {"retry": 0}})

    project.write("in", "one")
    write("fast", "1G")
    run(expect=1)
    write("slow", "1G")
    assert run(expect=1) == []
    write("slow", "2G")
    project("retry", expect=1)
    assert project.lines("ran") == ["slow"]
    project.write("in", "two")
    project("retry", expect=1)
    assert project.lines("ran") == ["slow"]


@pytest.mark.parametrize("job", [{"script": "s.sh"}, {"run": ["./s.sh"]}])
@pytest.mark.parametrize("is_watched", [True, False])
def test_a_script_edited_while_rows_run_and_wait_gives_one_version(project, run, job, is_watched):
    project.write("s.sh", f'#!/bin/sh\necho >> started\n{until("go")}\necho old > "$item"\n')
    project.jobs({"t": job | {"each": ["x", "y", "z"], "outputs": ["{item}"]}})
    controller = project.start("run", "jobs.yaml", "-j", "1", *["--once"] * (not is_watched))
    wait_until(lambda: project.has("started"))
    project.write("s.sh", '#!/bin/sh\necho new > "$item"\n')
    project.write("go")
    assert controller.wait() == 0
    if not is_watched:
        project.wait_for_rest()
        run()
    assert [project.read(name) for name in "xyz"] == ["new\n"] * 3
    assert [len(project.job(f"t/{name}")["attempts"]) for name in "xy"] == [2, 1] or not is_watched


def test_a_script_cut_short_under_its_attempt_and_put_back_is_not_a_success(project, run):
    whole = f"#!/bin/sh\n{until('go')}\ntouch read\n{until('end')}\necho ran >> ran\n"
    project.write("s.sh", whole)
    project.jobs({"a": {"script": "s.sh"}})
    project.write("go")
    run("--once")
    wait_until(lambda: project.has("read"))
    project.write("s.sh", whole)
    project.write("end")
    run()
    assert project.history("a", "version")[0] is None
    assert len(project.lines("ran")) == 2


def test_a_jobs_file_edited_under_a_live_controller_is_taken_in_before_it_ends(project):
    project.jobs({"a": logged(f"{until('go')}; echo old > o")})
    controller = project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("ran"))
    project.jobs({"a": logged("echo new > o")})
    project.write("go")
    assert (controller.wait(), project.lines("o")) == (0, ["new"])


def test_a_single_command_whose_script_is_edited_under_it_does_not_exit_0(project):
    project.write("s.sh", f"#!/bin/sh\ntouch started\n{until('go')}\necho ran >> ran\n")
    command = project.start("run", "--", "./s.sh")
    wait_until(lambda: project.has("started"))
    project.write("s.sh", "#!/bin/sh\n")
    project.write("go")
    assert command.wait() == 1
    assert '"s.sh" has changed' in command.stderr.read()


def test_sources_that_match_the_jobs_own_and_later_outputs_cost_nothing(project, run, cron):
    project.write("ref.fa")
    index = logged("date +%N > ref.fa.fai", sources=["ref.fa*"], outputs=["ref.fa.fai"])
    project.jobs({"index": index, "dict": logged("date +%N > ref.fa.dict", needs=["index"], outputs=["ref.fa.dict"])})
    assert (run(), run(), cron(calls=2)) == (["dict", "index"], [], [])


def test_an_undeclared_index_that_comes_out_the_same_settles(project, run):
    project.write("ref.fa")
    project.jobs({"index": logged("echo same > ref.fa.fai", sources=["ref.fa*"])})
    assert (run(), run()) == (["index", "index"], [])


def test_a_job_may_build_its_program_and_use_up_its_input(project, run):
    project.write("in")
    build = "printf '#!/bin/sh\\nmv in out\\n' > tool; chmod +x tool; ./tool"
    project.jobs({"a": logged(build, sources=["in"])})
    assert (run(), run()) == (["a"], [])


LOOPS = {
    "itself": {"a": logged("date +%N >> in", sources=["in"])},
    "a dependant": {"a": logged(sources=["in"]), "b": logged("date +%N >> in", needs=["a"])},
    "each other": {"a": logged("date +%N >> x", sources=["in"]), "b": logged("date +%N >> in", sources=["x"])},
    "a failure": {"a": logged("date +%N >> in; exit 1", sources=["in"], retry=1)},
}


@pytest.mark.parametrize("jobs", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize("flags", [[], ["--once"]])
def test_a_run_that_keeps_making_a_job_stale_stops(project, run, cron, jobs, flags):
    project.write("in")
    project.jobs(jobs, defaults={"retry": {"backoff": "0s"}})
    ran = cron(calls=8) if flags else run(expect=1)
    assert ran.count("a") in (2, 3)
    assert cron(calls=2) == []
    if "retry" not in jobs["a"]:
        assert "config: its own run keeps making it stale" in cron.output.stdout


def test_a_person_can_edit_a_source_between_calls_of_cron_any_number_of_times(project, cron):
    project.jobs({"a": logged(sources=["in"])})
    for version in "1234":
        project.write("in", version)
        assert cron(calls=2) == ["a"]


def test_two_cron_lines_that_write_one_file_do_not_take_turns_for_ever(project, cron):
    project.jobs({"a": logged("echo x > o", outputs=["o"])})
    project.write("other.yaml", project.read("jobs.yaml"))
    rounds = [cron(calls=2) + cron(calls=2, file="other.yaml") for _ in range(4)]
    assert rounds[-1] == []


def test_a_bundled_job_is_compared_with_its_snapshot(project, run, cron):
    def write(code, argument):
        project.write("code/s.sh", f'#!/bin/sh\necho {code}$1 >> "{project.path}/ran"')
        project.jobs({"a": {"run": f"./s.sh {argument}", "bundle": "code"}})

    write("old", 1)
    assert run() == ["old1"]
    write("new", 1)
    assert (cron(calls=2), would_run(project)) == ([], {"a": '"code/s.sh" has changed'})
    assert (run(), run()) == (["new1"], [])
    write("newer", 2)
    assert run() == ["newer2"]


def test_a_new_nights_run_finishes_the_jobs_of_the_last_and_no_others(project, cron):
    def write(rows):
        project.write("t.csv", "\n".join(["id", *rows]))
        command = 'echo "$MULLIGAN_RUN $id" >> ran; [ $id != x ] || [ $MULLIGAN_ATTEMPT = 2 ]'
        project.jobs(
            {"t": {"each": "t.csv", "run": command, "retry": {"backoff": "0s"}}, "b": logged(sources=["t.csv"])}
        )

    write(["x"])
    project.write("jobs.yaml", project.read("jobs.yaml").replace('"0s"', '"1s"'))
    assert cron("--name", "monday", calls=1) == ["b", "monday x"]
    write(["y"])
    wait_until(lambda: cron("--name", "tuesday", calls=1) is None or project.status("--run", "monday")["ended"])
    assert sorted(project.lines("ran")) == ["b", "b", "monday x", "monday x", "tuesday y"]
    assert project.status("--run", "monday")["state"] == "succeeded"


@pytest.mark.parametrize("keys", [{}, {"bundle": True}])
def test_a_module_that_its_program_imports_counts_and_no_other(project, run, keys):
    project.write("main.py", "import os\nfrom tools import (\n    lib,\n)\n")
    project.write("tools/lib.py", "from . import deep")
    project.write("tools/deep.py")
    project.jobs({"a": logged("python3 -B main.py", **keys)})
    run()
    project.write("unused.py", "x = 1")
    assert run() == []
    project.write("tools/deep.py", "x = 1")
    assert run() == ["a"]


def test_the_file_of_a_globs_row_counts_unless_the_job_itself_changed_it(project, run):
    project.write("in/a")
    project.write("in/b")
    project.jobs({"t": logged('echo seen >> "$item"', each="in/*", key="stem")})
    assert (run(), run()) == (["t/a", "t/b"], [])
    project.write("in/b", "new")
    assert run() == ["t/b"]


@pytest.mark.parametrize(
    "keys", [{"sources": ["bam/*"]}, {"sources": ["bam"]}, {"run": "echo call >> ran; cat bam/* > all"}]
)
def test_an_intermediate_file_that_a_later_job_names_is_made_again_for_it(project, run, keys):
    def write(version):
        align = logged('echo $item > "bam/$item"', each=["x", "y"], outputs=["bam/{item}"])
        index = logged(each=["x", "y"], needs=["align/{item}"])
        call = logged("cat */[xy] > all", needs=["index"], env={"V": version}) | keys
        project.jobs({"align": align, "index": index, "call": call, "plot": logged(needs=["call"], env={"V": version})})

    write("1")
    run()
    (project.path / "bam/x").unlink()
    assert run() == []
    write("2")
    assert run() == ["align/x", "call", "index/x", "plot"]
    assert project.lines("all") == ["x", "y"]


def test_dependants_run_again_when_the_result_that_is_accepted_is_a_new_one(project, run, finished):
    chain(project, b={"sources": []})
    project.write("in", "two")
    project.write("a.out", "by hand")
    project("accept", "a")
    assert (run(), project.read("b.out")) == (["b"], "by hand")


def test_a_report_runs_again_when_a_failed_row_is_accepted(project, run):
    project.jobs({"a": logged("exit 1", retry=0), "report": logged(after_any=["a"])})
    run(expect=1)
    project("accept", "a")
    assert run() == ["report"]


@pytest.mark.parametrize(("rows", "flags"), [("a,x\nb,y", []), ("a,x", ["--fresh"])])
def test_an_output_that_is_no_longer_declared_is_not_merged(project, run, rows, flags):
    work = logged('echo "$id,$group" > "out/$group.$id"', each="t.csv", outputs=["out/{group}.{id}"])
    project.jobs({"work": work, "merge": logged("cat out/* > all", needs=["work"])})
    project.write("t.csv", "id,group\na,x\nb,x")
    run()
    project.write("t.csv", f"id,group\n{rows}")
    run(*flags)
    assert (project.read("all").strip(), project.kept()) == (rows, ["b,x\n"])


def test_a_source_inside_a_directory_that_is_updated_in_place_counts(project, run):
    project.jobs({"a": logged("cp data/in data/index", sources=["data/in"], outputs=["data"], keep_outputs=True)})
    for version in "12":
        project.write("data/in", version)
        assert (run(), run()) == (["a"], [])


def test_a_source_that_is_edited_under_an_attempt_and_put_back_is_not_a_success(project):
    project.write("in", "1")
    project.jobs({"a": logged(f"{until('go')}; cp in o; {until('end')}", sources=["in"])})
    controller = project.start("run", "jobs.yaml")
    wait_until(lambda: project.has("ran"))
    project.write("in", "2")
    project.write("go")
    wait_until(lambda: project.lines("o"))
    project.write("in", "1")
    project.write("end")
    assert (controller.wait(), project.read("o")) == (0, "1")


def test_declaring_a_source_or_no_longer_declaring_it_runs_nothing(project, run):
    project.write("in")
    project.jobs({"a": logged()})
    run()
    for sources in ["in"], [], ["i*"]:
        project.jobs({"a": logged(sources=sources)})
        assert run() == []
    project.write("in", "new")
    assert run() == ["a"]


def test_pointing_a_source_at_other_files_that_were_always_there_runs_it_again(project, run):
    project.write("v1/ref", "1")
    project.write("v2/ref", "2")
    (project.path / "current").symlink_to("v1")
    project.jobs({"a": logged(sources=["current/ref"])})
    run()
    (project.path / "current").unlink()
    (project.path / "current").symlink_to("v2")
    assert run() == ["a"]
    project.jobs({"a": logged(sources=["v1/ref"])})
    assert run() == ["a"]


def test_the_log_of_cron_itself_is_no_source(project):
    project.jobs({"a": logged(sources=["."], outputs=["ran"], keep_outputs=True)})
    for _ in range(3):
        with (project.path / "cron.log").open("a") as log:
            assert project.start("run", "jobs.yaml", stdout=log, stderr=log).wait() == 0
    assert project.lines("ran") == ["a"]


def test_an_earlier_run_does_not_finish_on_a_later_runs_file(project, cron):
    command = f'[ "$MULLIGAN_RUN" = tuesday ] || {until("go")}'
    jobs = {"a": logged("echo $MULLIGAN_RUN > mid", outputs=["mid"]), "slow": {"run": command}}
    project.jobs(jobs | {"b": logged("cat mid >> seen", needs=["a", "slow"])})
    wait_until(
        lambda: project("run", "jobs.yaml", "--once", "--name", "monday") and project.states()["a"] == "succeeded"
    )
    project("run", "jobs.yaml", "--name", "tuesday")
    project.write("go")
    project.wait_for_rest()
    cron("--name", "tuesday", calls=2)
    assert (project.lines("seen"), project.status("--run", "monday")["state"]) == (["tuesday"], "failed")


def test_a_rows_file_that_grows_under_its_attempt_is_read_again(project):
    project.write("in/a", "1")
    project.jobs({"t": logged(f'cp "$item" out/; {until("go")}', each="in/*", outputs=["out/{stem}"])})
    controller = project.start("run", "jobs.yaml")
    wait_until(lambda: project.lines("out/a"))
    project.write("in/a", "12")
    project.write("go")
    assert (controller.wait(), project.read("out/a")) == (0, "12")


def test_a_withdrawn_row_is_not_merged_although_another_run_made_its_output_last(project, run):
    def write(rows):
        work = logged('echo $item > "out/$item"', each=rows, outputs=["out/{item}"])
        project.jobs({"work": work, "merge": logged("cat out/* > all", needs=["work"])})

    write(["a", "b"])
    run("--name", "main")
    run("--name", "trial")
    write(["a"])
    run("--name", "main")
    assert project.lines("all") == ["a"]


@pytest.mark.parametrize(
    ("command", "is_reader"),
    [("find res -name '*.bam'", True), ("echo res", False), ("rm -f res/x.bam", False), ("true --outdir res", False)],
)
def test_only_a_word_that_may_be_read_brings_back_an_intermediate_file(project, run, command, is_reader):
    jobs = {"a": logged("touch res/x.bam", outputs=["res/x.bam"]), "b": logged(needs=["a"])}
    project.jobs(jobs | {"c": logged(f"{command}; touch res/all", needs=["b"], outputs=["res/all"])})
    run()
    for name in "x.bam", "all":
        (project.path / "res" / name).unlink(missing_ok=True)
    assert run() == (["a", "b", "c"] if is_reader else ["c"])


@pytest.mark.parametrize(
    ("command", "program", "helper"),
    [
        ("python3 -B p.py", "from lib import (  # a, b\n    u,\n)", "lib/u.py"),
        ("python3 -B -m lib.u", "", "lib/__init__.py"),
        ("python3 -B p.py", 'import sys\nsys.path.insert(0, "lib")\nimport u', "lib/u.py"),
        ("python3 -B p.py", 'import subprocess\nsubprocess.run(["sh", "lib/s.sh"])', "lib/s.sh"),
        ("python3 -B -c 'import lib.u; pass'", "", "lib/u.py"),
        ("python3 -B - <<END\nimport lib.u\nEND", "", "lib/u.py"),
        ("PATH=$PWD/lib:$PATH s.sh", "", "lib/s.sh"),
    ],
)
def test_helpers_count_however_they_are_reached(project, run, command, program, helper):
    project.write("p.py", program)
    for name in "u.py", "__init__.py", "s.sh":
        project.write(f"lib/{name}", "#!/bin/sh\n").chmod(0o755)
    project.jobs({"a": logged(command)})
    run()
    project.write(helper, "#!/bin/sh\n# edited\n")
    assert run() == ["a"]
