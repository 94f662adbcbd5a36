"""A secret in a row's key stays out of its job's name."""

SECRET = "hunter2hunter2"
URLS = [
    f"https://b.example/a.bam?X-Amz-Signature={SECRET}1",
    f"https://b.example/a.bam?X-Amz-Signature={SECRET}2",
    f"postgres://app:{SECRET}@db/x",
]


def test_it_is_shown_and_stored_nowhere(project):
    project.write("rows.csv", "\n".join(["url", *URLS, ""]))
    first = {"each": "rows.csv", "run": 'echo "$url" >> ran'}
    second = {"each": "rows.csv", "needs": "first/{url}", "run": "exit 1", "retry": 0}
    project.jobs({"first": first, "second": second}, notify="cat >> told")
    said = [project("run", "jobs.yaml", "--json", expect=1), project("status"), project("why")]
    assert sorted(project.lines("ran")) == URLS
    assert not [it for it in said if SECRET in it.stdout + it.stderr]
    assert SECRET not in "".join(project.lines("told"))
    assert not list(project.path.rglob(f"*{SECRET}*"))
    assert not [it for it in project.path.glob(".mulligan/ledger*") if SECRET.encode() in it.read_bytes()]
