"""The real command against the stand-in."""

import json
import sys
import time
from shlex import quote

import pytest

from support import until, wait_until

GOOGLE = "--backend", "google-batch"
POOLS = {"cloud": {"backend": "google-batch"}}


def models(service):
    return [job.machine.provisioning_model.name for job in service.jobs.values()]


def test_a_dsub_task_that_is_preempted_twice_ends_on_a_standard_machine(service, project, mulligan):
    bucket = service.buckets / "bucket"
    (bucket / "ref").mkdir()
    for name in "it's $(a).txt", "ref/a.fa", "ref/a.fai":
        (bucket / name).write_text(f"{name}\n")
    header = "--env SAMPLE\t--input IN\t--input-recursive REF\t--output OUT\t--output-recursive ALL\t--label batch"
    row = "NA1\tgs://bucket/it's $(a).txt\tgs://bucket/ref\tgs://bucket/out/*.txt\tgs://bucket/all\tb7"
    project.write("tasks.tsv", f"{header}\n{row}\n")
    service.fates = [50001, 50001]
    command = 'cat "$IN" "$REF"/* $FA > "$(dirname "$OUT")/$SAMPLE.txt"; false; mkdir "$ALL/d"; ls > "$ALL/d/cwd"'
    flags = "--preemptible", "2", "--retries", "3", "--image", "debian", "--input", "FA=gs://bucket/ref/*.fa"
    mulligan("run", *GOOGLE, *flags, "--tasks", "tasks.tsv", "--command", command)
    assert models(service) == ["SPOT", "SPOT", "STANDARD"]
    assert [each["cause"] for each in mulligan.attempts()["tasks/1"]] == ["preempted", "preempted", None]
    assert (bucket / "out/NA1.txt").read_text() == "it's $(a).txt\nref/a.fa\nref/a.fai\nref/a.fa\n"
    assert (bucket / "all/d/cwd").read_text() == ""
    assert {job.spec.labels["batch"] for job in service.jobs.values()} == {"b7"}


def test_links_are_published_as_what_they_point_to(service, project, mulligan):
    elsewhere = project.write("in the image", "far\n")
    run = f"""
        cd "$ALL"; mkdir d; echo near > d/real
        ln -s d/real .file; ln -s d folder; ln -s {quote(str(elsewhere))} 'd/$(far)'; ln -s "$ALL/.file" "$ONE"
    """
    outputs = {"ALL": "gs://bucket/all/", "ONE": "gs://bucket/one"}
    project.jobs({"job": {"run": run, "outputs": outputs, "image": "debian"}}, pools=POOLS)
    mulligan("run", "jobs.yaml")
    bucket = service.buckets / "bucket"
    files = [bucket / "one", *bucket.glob("all/**/*")]
    published = {str(path.relative_to(bucket)): path.read_text() for path in files if path.is_file()}
    near = dict.fromkeys(["one", "all/.file", "all/d/real", "all/folder/real"], "near\n")
    assert published == near | dict.fromkeys(["all/d/$(far)", "all/folder/$(far)"], "far\n")


@pytest.mark.parametrize("target", ["nowhere", "."])
def test_a_link_that_cannot_be_followed_fails_the_job(service, project, mulligan, target):
    job = {"run": f'touch "$ALL/real"; ln -s {target} "$ALL/link"', "outputs": {"ALL": "gs://bucket/all/"}, "retry": 0}
    project.jobs({"job": job}, pools=POOLS)
    mulligan("run", "jobs.yaml", expect=1)
    assert "cannot publish the link" in project("logs", "job").stdout
    assert not list((service.buckets / "bucket").iterdir())


@pytest.mark.parametrize(("name", "status"), [("x#1", 1), ("x#1.txt", 0), ("2027", 0)])
def test_a_name_that_gcloud_would_change_fails_the_job(service, project, mulligan, name, status):
    job = {"run": f'touch "$ALL/{name}"', "outputs": {"ALL": "gs://bucket/all/"}, "retry": 0}
    project.jobs({"job": job}, pools=POOLS)
    mulligan("run", "jobs.yaml", expect=status)
    assert [path.name for path in service.buckets.glob("bucket/all/*")] == ([] if status else [name])


@pytest.mark.slow
def test_a_script_that_is_edited_after_it_was_sent_runs_again(service, project, mulligan):
    project.write("job.sh", 'echo old > "$OUT"')
    project.jobs({"job": {"script": "job.sh", "outputs": {"OUT": "gs://bucket/out"}}}, pools=POOLS)
    service.fates = ["late"]
    mulligan("run", "jobs.yaml", "--once")
    [queued] = service.jobs.values()
    edited = project.write("job.sh", 'echo new > "$OUT"').stat().st_ctime
    wait_until(lambda: time.time() > edited + 2.1)  # Longer than the clocks are allowed to differ.
    queued.has_booted.set()
    mulligan("run", "jobs.yaml")
    assert (service.buckets / "bucket/out").read_text() == "new\n"


@pytest.mark.slow
def test_time_grows_and_only_a_success_is_published(service, project, mulligan):
    def job(name, run, **more):
        return {"run": run, "outputs": {"OUT": f"gs://bucket/{name}"}, "retry": {"error": 0}, **more}

    slow = job("slow", 'echo "$MULLIGAN_TIME_S" > "$OUT"; [ "$MULLIGAN_ATTEMPT" = 2 ] || sleep 600')
    jobs = {
        "slow": slow | {"resources": {"time": "1s"}, "retry": {"timeout": {"grow": 60}}},
        "lazy": job("lazy", "true"),
    }
    jobs["broken"] = job("broken", 'echo half > "$OUT"; echo "ValueError: no"; exit 1')
    jobs["starved"] = job("starved", 'touch "$OUT"', inputs=["gs://bucket/absent"])
    project.jobs(jobs, pools=POOLS, defaults={"retry": {"backoff": "0s"}})
    mulligan("run", "jobs.yaml", expect=1)
    attempts = mulligan.attempts()
    assert [(each["exit_code"], each["resources"]["time"]) for each in attempts["slow"]] == [(50005, 1), (0, 60)]
    assert attempts["lazy"][0]["evidence"] == "exit 0, but it did not write gs://bucket/lazy"
    assert "gs://bucket/absent" in attempts["starved"][0]["evidence"]
    assert {path.name: path.read_text() for path in (service.buckets / "bucket").iterdir()} == {"slow": "60\n"}


def test_a_stockout_moves_to_the_next_region_and_spends_nothing(service, mulligan, capfd):
    service.out_of_stock = {"us-east1"}
    mulligan("run", *GOOGLE, "--regions", "us-east1", "us-west1", "--retries", "0", "--", "echo", "hello")
    assert capfd.readouterr().out == "hello\n"
    states = [(job.region, job.state) for job in service.jobs.values()]
    assert states == [("us-east1", "CANCELLED"), ("us-west1", "SUCCEEDED")]


@pytest.mark.slow
def test_faults_and_kills_lose_nothing_repeat_nothing_and_leak_nothing(service, project, mulligan):
    run = f'echo "$item" >> effects; {until("go")}'
    project.jobs({"work": {"each": "1..5", "run": run, "workdir": str(project.path), "retry": 0}}, pools=POOLS)
    service.faults |= {"create": [None, 429, "drop", None, "hang"], "list": [503]}
    first = project.start("run", "jobs.yaml")
    wait_until(lambda: service.lost)
    first.kill()
    said = "".join(first.communicate()) + mulligan("run", "jobs.yaml", "--once").output
    service.faults["list"] = [401]
    project.write("go")
    said += mulligan("run", "jobs.yaml").output
    assert (sorted(project.lines("effects")), len(service.jobs)) == (list("12345"), 5)
    assert list(map(len, mulligan.attempts().values())) == [1] * 5
    kept = b"".join(path.read_bytes() for path in (project.path / ".mulligan").rglob("*") if path.is_file())
    key = json.loads((service.directory / "key.json").read_text())["private_key"].splitlines()[1]
    assert [secret for secret in [*service.issued, key] if secret in said or secret.encode() in kept] == []


@pytest.mark.parametrize(("outage", "notice"), [(503, "No news from Google Batch"), ("hang", "Batch is not answering")])
def test_once_returns_during_an_outage_and_a_later_one_carries_on(service, mulligan, project, outage, notice):
    project.jobs({"work": {"run": "true"}}, pools=POOLS)
    service.outage = outage
    began = time.monotonic()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mulligan.backends.remote.backend._SILENCE_TIMEOUT", 0.5 if outage == "hang" else 8)
        assert mulligan("run", "jobs.yaml", "--once").stderr.count(notice) == 1
    assert time.monotonic() - began < 20
    service.outage = None
    wait_until(lambda: json.loads(mulligan("run", "jobs.yaml", "--once", "--json").stdout)["state"] == "succeeded")
    assert len(service.jobs) == 1


def test_without_the_sdk_check_works_and_run_names_the_extra(project):
    project.write("blocked/sitecustomize.py", "import sys; sys.modules['google'] = None")
    project.env["PYTHONPATH"] = str(project.path / "blocked")
    shown = project("check", "--show-requests", "--json", *GOOGLE, "--preemptible", "--", sys.executable).stdout
    [sent] = json.loads(shown)["requests"]
    assert sent["request"]["job"]["allocationPolicy"]["instances"][0]["policy"]["provisioningModel"] == "SPOT"
    assert "pip install google-cloud-batch" in project("run", *GOOGLE, "--", "true", expect=2).stderr


def test_a_single_commands_output_is_whole_or_it_fails(service, mulligan, capfd):
    mulligan("run", *GOOGLE, "--", "seq", "4100")
    assert capfd.readouterr().out.split() == [str(number) for number in range(1, 4101)]
    service.faults["logs"] = [403]
    assert "not all of its output" in mulligan("run", *GOOGLE, "--", "seq", "5", expect=1).output
    assert len(service.jobs) == 2


@pytest.mark.parametrize("image", [{}, {"image": "debian"}])
@pytest.mark.slow
def test_a_writer_finishes_before_its_file_is_published(service, project, mulligan, image):
    job = {"run": 'seq 3 > >(sleep 1.5; cat > "$OUT")', "outputs": {"OUT": "gs://bucket/o"}, **image}
    project.jobs({"job": job}, pools=POOLS)
    mulligan("run", "jobs.yaml")
    assert (service.buckets / "bucket/o").read_text() == "1\n2\n3\n"


def test_the_debug_log_shows_requests_and_answers_but_no_secret(service, project, mulligan, monkeypatch):
    monkeypatch.setattr("mulligan.debug._is_on", True)
    project.jobs({"job": {"run": 'echo "$API_TOKEN"', "env": {"API_TOKEN": "hunter2 'é' \"hunter2\""}}}, pools=POOLS)
    service.faults["create"] = [503]
    said = mulligan("run", "jobs.yaml").stderr
    for expected in "> create", '"maxRetryCount": 0', "< failed: 503", "SUCCEEDED", "is IN_DOUBT":
        assert expected in said
    assert [secret for secret in ("hunter2", *service.issued) if secret in said] == []


def test_the_debug_log_of_a_command_that_drives_nothing_shows_no_secret(service, project, mulligan, monkeypatch):
    project.jobs({"job": {"run": 'echo "with $API_TOKEN"', "env": {"API_TOKEN": "plum hunter2"}}}, pools=POOLS)
    mulligan("run", "jobs.yaml", "--once")
    monkeypatch.setattr("mulligan.debug._is_on", True)
    monkeypatch.setattr("mulligan.debug._secrets", {})
    said = mulligan("logs", "job", "--follow").stderr
    assert "with ***" in said
    assert "hunter2" not in said


def test_the_debug_log_leaves_out_the_files_of_a_bundle(service, project, mulligan, monkeypatch):
    monkeypatch.setattr("mulligan.debug._is_on", True)
    project.jobs({"job": {"run": "true", "bundle": ".", "env": {"API_TOKEN": "hunter2"}}}, pools=POOLS)
    said = mulligan("run", "jobs.yaml", "--once").stderr
    assert "mulligan_fetch()" in said
    assert "H4sI" not in said  # So begins gzip in base64, which would hold the jobs file.


def test_a_boolean_setting_can_be_no(project):
    shown = project("check", "--show-requests", *GOOGLE, "--set", "external_ip=no", "--", "true").stdout
    assert '"noExternalIpAddress": true' in shown


@pytest.mark.slow
def test_a_night_is_detached_and_another_is_resumed_with_its_own_param(service, project, mulligan):
    job = {"run": 'echo "$night" > "$OUT"', "outputs": {"OUT": "gs://bucket/{night}"}, "image": "debian"}
    project.jobs({"job": job}, pools=POOLS, params=["night"])
    mulligan("run", "jobs.yaml", "--once", "--param", "night=$(it's) 1")
    project("run", "jobs.yaml", "--detach", "--param", "night=2")
    project("resume", "--run", "id:1")
    wait_until(lambda: project.status("--run", "night=2")["state"] == "succeeded")
    published = {path.name: path.read_text() for path in (service.buckets / "bucket").iterdir()}
    assert published == {"$(it's) 1": "$(it's) 1\n", "2": "2\n"}
    assert len(service.jobs) == 2
