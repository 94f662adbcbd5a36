"""A run's secrets stay in its logs."""

import base64
import gzip
import json
import re
import stat
from pathlib import Path


def report_data(project):
    page = project("report", "-o", "-").stdout
    return gzip.decompress(base64.b64decode(re.search(r"H4sI[\w+/=]+", page)[0])).decode()


def test_no_secret_leaves_the_log(project):
    secrets = {name: f"{name}-s3cr3t" for name in ("url", "inherited", "env", "column", "inline")}
    project.env |= {"CI_TOKEN": secrets["inherited"], "WORD": secrets["url"]}
    project.write("rows.csv", f"id,db_password\na,{secrets['column']}\n")
    said = "could not connect to postgres://app:$WORD@db/x with $CI_TOKEN $MY_KEY $db_password $A_SECRET"
    run = f'A_SECRET={secrets["inline"]}\necho "{said}"; exit 1'
    job = {"each": "rows.csv", "env": {"MY_KEY": secrets["env"]}, "run": run, "retry": 0}
    project.jobs({"load": job}, notify="cat >> notified")
    done = project("run", "jobs.yaml", expect=1)
    [attempt] = project.job("load/a")["attempts"]
    assert attempt["evidence"] == "could not connect to postgres://app:***@db/x with *** *** *** ***"
    shown = [done.stdout + done.stderr, project("why").stdout, "".join(project.lines("notified")), report_data(project)]
    assert all("app:***@db" in text and "s3cr3t" not in text for text in shown)
    log = Path(attempt["log"])
    assert all(secret in log.read_text() for secret in secrets.values())
    assert stat.S_IMODE((project.path / ".mulligan").stat().st_mode) == 0o700
    others = (path for path in (project.path / ".mulligan").glob("*") if path.is_file())
    assert not any(b"s3cr3t" in path.read_bytes() for path in others)


def test_a_row_that_is_a_signed_address_is_masked_for_other_readers(project):
    project.write("rows.csv", "url\nhttps://store.example/a?sig=s3cr3t\n")
    project.jobs({"get": {"each": "rows.csv", "run": "exit 1", "retry": 0}}, notify="cat >> notified")
    project("run", "jobs.yaml", expect=1)
    texts = [report_data(project), *(json.loads(line)["text"] for line in project.lines("notified"))]
    assert ["sig=***" in text and "s3cr3t" not in text for text in texts] == [True] * 3


def test_the_diagnose_command_masks(project):
    project.env["CI_TOKEN"] = "s3cr3t"
    done = project("diagnose", "--json", input="Error: s3cr3t was refused by db://me:word@host\n")
    assert json.loads(done.stdout)["evidence"] == "Error: *** was refused by db://me:***@host"


def test_a_request_is_shown_without_its_secrets(project):
    job = {"run": "curl 'https://store.example/a?sig=s3cr3t-url'", "env": {"API_TOKEN": "s3cr3t-env"}}
    project.jobs({"get": job}, pools={"p": {"backend": "slurm"}})
    shown = str(json.loads(project("check", "jobs.yaml", "--show-requests", "--json").stdout)["requests"])
    assert "sig=***" in shown
    assert "s3cr3t" not in shown
