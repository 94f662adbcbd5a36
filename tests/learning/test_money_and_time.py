import pytest

POOLS = {"spot": {"spot": True, "price": {"cpu": 1}}, "regular": {"price": {"cpu": 3}}}
LADDER = {"ladder": ["spot", "regular"]}


def first_pools(project):
    return [job["attempts"][0]["pool"] for job in project.status()["jobs"]]


def test_a_deadline_leaves_spot_in_time_for_the_job_and_what_follows_it(project):
    def job(time, **keys):
        return {"run": "true", "resources": {"time": time}, **keys}

    jobs = {"short": job("10m"), "long": job("40m"), "early": job("20m"), "late": job("25m", needs="early")}
    project.jobs(jobs, pools=POOLS, defaults=LADDER, deadline="1h")
    project("run", "jobs.yaml")
    assert first_pools(project) == ["spot", "regular", "regular", "spot"]
    assert "would miss the deadline" in project("why", "long").stdout


def test_a_job_that_waits_for_spot_leaves_it_as_the_deadline_nears(project):
    pools = {"spot": {"spot": True, "max_running": 1}, "regular": {}}
    holder = {"run": "until [ -e moved ]; do sleep 0.02; done", "pool": "spot"}
    project.jobs(
        {"holder": holder, "job": {"run": "touch moved", "resources": {"time": "29.5s"}, **LADDER}},
        pools=pools,
        deadline="1m",
    )
    project("run", "jobs.yaml", "-j", "2")
    assert project.history("job", "pool") == ["regular"]


def test_max_cost_stops_launching_until_it_is_raised(project):
    def write(most):
        rows = {"each": "1..6", "run": "sleep 0.2", "resources": {"time": "1m"}}
        project.jobs({"t": rows}, pools={"p": {"price": {"cpu": 18000}}}, max_cost=most)

    write(3)
    result = project("run", "jobs.yaml", "-j", "2", expect=1)
    assert "reached its max_cost of 3 (raise it to go on)" in result.stdout
    assert "expected to reach max_cost" in result.stderr
    assert project.status()["counts"]["succeeded"] <= 4
    assert project.status()["cost"] >= 3
    write(10000)
    project("run", "jobs.yaml")


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ({"max_cost": 5}, '"price"'),
        ({"deadline": "2027-13-01"}, "not a time"),
        ({"learn": {"braker": False}}, "breaker"),
    ],
)
def test_bad_goals(project, top, expected):
    project.jobs({"job": {"run": "true"}}, **top)
    assert expected in project("check", "jobs.yaml", expect=2).stderr
