"""A real Kubernetes cluster for each test process, so that a test can break it without disturbing the others.

Each test has its own namespace, and mulligan runs there with exactly the permissions that the docs give.
"""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from support import lab_directory, lab_is_unavailable, wait_until

ROOT = Path(__file__).parent.parent
SCRIPT = ROOT / "tests/labs/k8s-lab"
IMAGE = "localhost/k8s-lab/busybox:1"
HOST_PYTHON = ["/usr", sys.base_prefix, sys.prefix, str(ROOT)]


class Lab:
    def __init__(self, directory):
        self.directory = directory
        exports = shlex.split(self("env"))
        self.env = dict(word.split("=", 1) for word in exports if word != "export")

    def __call__(self, verb, *args):
        return _run(SCRIPT, verb, self.directory, *args)


class Cluster:
    """One namespace, as its administrator sees it."""

    def __init__(self, lab, project):
        self.lab, self.project, self.namespace = lab, project, f"test-{os.urandom(4).hex()}"
        self.kubeconfig = project.path / "kubeconfig"
        self._broken_nodes = []
        self.kubectl("create", "namespace", self.namespace)
        self.kubectl("apply", "-f", ROOT / "examples/kubernetes/rbac.yaml")
        config = yaml.safe_load(Path(lab.env["KUBECONFIG"]).read_text())
        config["users"][0]["user"]["token"] = self.kubectl("create", "token", "mulligan")
        config["contexts"][0]["context"]["namespace"] = self.namespace
        self.kubeconfig.write_text(json.dumps(config))
        self.server = config["clusters"][0]["cluster"]["server"]
        self.wait(lambda: self.kubectl("get", "serviceaccount", "default", "--ignore-not-found"))

    def kubectl(self, *args, **options):
        env = self.lab.env
        cache = f"--cache-dir={self.lab.directory}/cache"
        return _run(env["KUBECTL"], cache, "--kubeconfig", env["KUBECONFIG"], "-n", self.namespace, *args, **options)

    def create(self, manifest):
        self.kubectl("create", "-f", "-", input=json.dumps(manifest))

    def get(self, kind, *args):
        return json.loads(self.kubectl("get", kind, "-o", "json", *args))["items"]

    def wait(self, condition, timeout=120):
        """For conditions that are costly to check."""
        return wait_until(lambda: condition() or time.sleep(0.3), timeout)

    def running_pod(self, selector):
        return self.wait(lambda: self.get("pods", "-l", selector, "--field-selector=status.phase=Running"))[0]

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        path = f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", input=eviction)

    def allow_nodes(self):
        self.kubectl("create", "clusterrole", self.namespace, "--verb=get,list", "--resource=nodes")
        account = f"--serviceaccount={self.namespace}:mulligan"
        self.kubectl("create", "clusterrolebinding", self.namespace, f"--clusterrole={self.namespace}", account)

    def break_node(self, verb, node):
        self._broken_nodes.append(node)
        self.lab(verb, node)

    def settings(self, *paths, **container):
        """A pool's, with the project's directory mounted so that a test can talk to its jobs."""
        volumes, mounts = self.host_paths(*paths)
        main = {"name": "main", "imagePullPolicy": "Never", "volumeMounts": mounts, **container}
        return {"patch": {"spec": {"dnsPolicy": "Default", "volumes": volumes, "containers": [main]}}}

    def host_paths(self, *paths):
        named = {f"host-{number}": path for number, path in enumerate(dict.fromkeys([str(self.project.path), *paths]))}
        volumes = [{"name": name, "hostPath": {"path": path}} for name, path in named.items()]
        return volumes, [{"name": name, "mountPath": path, "readOnly": path in paths} for name, path in named.items()]

    def jobs(self, jobs, ladder=("on-demand",), **pool_keys):
        pools = {name: {"backend": "kubernetes", **pool(name), **self.settings(), **pool_keys} for name in ladder}
        defaults = {"image": IMAGE, "workdir": str(self.project.path), "ladder": list(ladder)}
        self.project.jobs(jobs, pools=pools, defaults=defaults)

    def restore(self):
        self.kubectl("delete", "jobs,pods", "--all", "--force", "--wait=false")
        for node in self._broken_nodes:
            self.lab("start-node", node)


def pool(name):
    spot = {"spot": True, "tolerations": "spot=true:NoSchedule"} if name.startswith("spot") else {}
    return {"node_selector": {"pool": name}, **spot}


def _run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


def _prepare(*args, **env):
    done = subprocess.run([SCRIPT, *args], env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        lab_is_unavailable(f"the Kubernetes lab cannot start here: {done.stderr.strip()[-2000:]}")


@pytest.fixture(scope="session")
def kubernetes_lab():
    if os.geteuid() or not shutil.which("apt-get") or not os.path.exists("/sys/fs/cgroup/memory/tasks"):
        lab_is_unavailable("the Kubernetes lab needs root on Debian, with version 1 of cgroups")
    with open(SCRIPT) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One installs, and the others wait.
        _prepare("install")
    with lab_directory(SCRIPT, "k8s-") as directory:
        _prepare("up", directory, K8S_LAB_NODE_GRACE="30s")
        yield Lab(directory)


@pytest.fixture
def cluster(kubernetes_lab, project, monkeypatch):
    cluster = Cluster(kubernetes_lab, project)
    project.env["KUBECONFIG"] = str(cluster.kubeconfig)
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    yield cluster
    project.close()
    cluster.restore()
