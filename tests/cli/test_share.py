"""`mulligan share`, with real other users: the owner, a member of the group, and an outsider."""

import grp
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import Project, lab_is_unavailable, until, wait_until
from support.slurm_lab import shared_directories

pytestmark = pytest.mark.slow

GROUP = "users"
OWNER, MEMBER, OUTSIDER = 24681, 24682, 24683
# In a mount namespace of its own, this covers a private directory such as /root with one that has only what is named.
REVEAL = 'exec 9<"$1" && mount -t tmpfs tmpfs "${1%/*}" && mkdir "$1" && mount -c --bind /proc/self/fd/9 "$1" && shift'


def hidden_directories():
    """Return the directories that Python needs, and whose parents other users cannot enter."""
    paths = (path for shared in shared_directories() for path in (Path(shared), *Path(shared).parents))
    return {str(path) for path in paths if not path.parent.stat().st_mode & 0o001}


class User(Project):
    """A project's directory, as one user sees it."""

    def __init__(self, path, user_id, is_in_group):
        super().__init__(path)
        groups = f"--groups={grp.getgrnam(GROUP).gr_gid}" if is_in_group else "--clear-groups"
        self._prefix = ["setpriv", f"--reuid={user_id}", f"--regid={user_id}", groups]
        for directory in hidden_directories():
            self._prefix = ["unshare", "--mount", "sh", "-c", f'{REVEAL} && exec "$@"', "sh", directory, *self._prefix]

    def command(self, *argv):
        return [*self._prefix, *argv]

    def __call__(self, *args, **options):
        return super().__call__(*args, timeout=60, umask=0, **options)

    def shell(self, text):
        return subprocess.run(self.command("sh", "-c", text), cwd=self.path, capture_output=True, text=True).stdout


@pytest.fixture
def users():
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        lab_is_unavailable("acting as other users needs root, and mount namespaces")
    path = Path(tempfile.mkdtemp(dir="/tmp"))
    os.chown(path, OWNER, OWNER)
    path.chmod(0o755)
    owner = User(path, OWNER, True)
    yield owner, User(path, MEMBER, True), User(path, OUTSIDER, False)
    owner.close()
    shutil.rmtree(path)


def test_a_member_follows_a_live_run_until_the_owner_withdraws_it(users):
    owner, member, outsider = users
    bad = {"run": f"{until('fail')}; echo 'ValueError: no flat field'; exit 1", "retry": 0}
    owner.jobs({"bad": bad, "slow": {"run": until("go")}}, notify="exit 1")
    owner("run", "jobs.yaml", "--detach", "-j2")
    assert "private to its owner" in member("status", expect=2).stderr

    owner("share", GROUP)
    assert "private to its owner" in outsider("status", expect=2).stderr
    watch = member.start("status", "--watch", "--json")
    owner.write("fail")
    wait_until(lambda: "no flat field" in member("why").stdout)
    assert 'Run "jobs" is running' in member("status").stdout
    owner.write("go")
    assert json.loads(watch.communicate()[0])["counts"] == {"failed": 1, "succeeded": 1}
    wait_until(lambda: not owner.processes())
    for call in ["why"], ["runs", "--json"]:
        assert member(*call).stdout == owner(*call).stdout
    assert "<title>jobs: failed" in member("report", "-o", "-").stdout

    owner("share", "--off")
    assert "private to its owner" in member("why", expect=2).stderr
    assert not owner.has(".mulligan-shared")


def test_a_member_can_change_nothing_and_read_no_secret(users):
    owner, member, outsider = users
    owner("run", "--", "true", "plain-argument")
    owner("share", GROUP)
    owner.env["API_TOKEN"] = "hunter2-inherited"
    script = 'echo plain-log-line; echo "Error: $API_TOKEN $DB_PASSWORD refused"; exit 1 # plain-command'
    job = {"run": script, "env": {"DB_PASSWORD": "hunter2-env", "OTHER": "plain-env"}, "retry": 0}
    pools = {"here": {"price": {"cpu": 1}}}
    owner.jobs(
        {"job": job, "row": {"run": "true", "each": ["{token}"]}}, pools=pools, params={"token": "hunter2-param"}
    )
    owner("run", "jobs.yaml", expect=1)

    assert "Error: *** *** refused" in member("why").stdout
    everything = member.shell("find .mulligan* -type f -exec cat {} +")
    assert "refused" in everything
    assert [word for word in ("hunter2", "plain-") if word in everything] == []
    assert member.shell("find .mulligan* -writable; find .mulligan -readable; cat .mulligan/ledger.sqlite") == ""
    assert outsider.shell("find .mulligan* -readable") == ""
    for call in ["logs"], ["cancel"], ["retry"], ["resume"], ["clean"], ["share", "--off"]:
        assert "private to its owner" in member(*call, expect=2).stderr

    owner("clean", "--run", "jobs")
    assert [run["run"] for run in json.loads(member("runs", "--json").stdout)["runs"]] == ["true"]


def test_nothing_is_published_into_a_directory_that_another_user_has_put_there(users):
    owner, member, _ = users
    owner.path.chmod(0o777)
    owner("run", "--", "true")
    assert "a group that you are in" in owner("share", "root", expect=2).stderr
    owner("share", GROUP)
    member.shell("mv .mulligan-shared old; mkdir -m 777 .mulligan-shared")
    owner("run", "--", "true")
    assert os.listdir(owner.path / ".mulligan-shared") == []
    assert "does not belong to the owner" in owner("share", GROUP, expect=2).stderr


def test_what_is_shared_makes_no_job_stale_and_a_new_ledger_is_private(project):
    project.jobs({"job": {"run": "true", "sources": ".", "bundle": True}})
    project("run", "jobs.yaml")
    assert "no group" in project("share", "no-such-group", expect=2).stderr
    project("share", str(os.getgid()))
    assert "already finished" in project("run", "jobs.yaml").stderr
    shutil.rmtree(project.path / ".mulligan")
    project("run", "jobs.yaml")
    assert "are private" in project("share").stdout
    assert not project.has(".mulligan-shared")
