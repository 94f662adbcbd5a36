"""One real Kubernetes cluster, which all test processes share.

Each test has its own namespace, and mulligan runs there with exactly the permissions that the docs give. To use a lab
that is already up: eval "$(tests/labs/k8s-lab env DIR)".
"""

import fcntl
import json
import os
import shutil
import ssl
import subprocess
import sys
import time
from base64 import b64decode
from contextlib import ExitStack, closing, contextmanager, nullcontext
from copy import deepcopy
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from support import exported, lab_directory, lab_is_unavailable, prepare_lab, wait_until

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "tests/labs/k8s-lab"
IMAGE = "localhost/k8s-lab/busybox:1"
HOST_PYTHON = ["/usr", sys.base_prefix, sys.prefix, str(ROOT)]


class Lab:
    """The running cluster. Calling it runs a verb of tests/labs/k8s-lab."""

    def __init__(self, directory):
        self.directory = directory
        self.env = exported(self("env"))
        self.config = yaml.safe_load(Path(self.env["KUBECONFIG"]).read_text())
        cluster = self.config["clusters"][0]["cluster"]
        self.server = cluster["server"]
        self._tls = ssl.create_default_context(cadata=b64decode(cluster["certificate-authority-data"]).decode())

    def __call__(self, verb, *args):
        return _run(SCRIPT, verb, self.directory, *args)

    def request(self, method, path, body=None):
        """Send a request as the administrator. kubectl takes a tenth of a second of CPU, too much for polling."""
        headers = {"Authorization": f"Bearer {self.config['users'][0]['user']['token']}"}
        with closing(HTTPSConnection(self.server.removeprefix("https://"), timeout=60, context=self._tls)) as server:
            server.request(method, path, body and json.dumps(body), headers | {"Content-Type": "application/json"})
            response = server.getresponse()
            answer = json.load(response)
        assert response.status < 300, answer["message"]
        return answer


class Cluster:
    """One namespace, as its administrator sees it."""

    def __init__(self, lab, project):
        self.lab = lab
        self.project = project
        self.namespace = f"test-{os.urandom(4).hex()}"
        self.server = lab.server
        self.kubeconfig = project.path / "kubeconfig"
        self._spares = []
        lab.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        for manifest in yaml.safe_load_all((ROOT / "examples/kubernetes/rbac.yaml").read_text()):
            self.create(manifest)
        config = deepcopy(lab.config)
        token = lab.request("POST", self._path("serviceaccounts/mulligan/token"), {"spec": {}})
        config["users"][0]["user"]["token"] = token["status"]["token"]
        config["contexts"][0]["context"]["namespace"] = self.namespace
        self.kubeconfig.write_text(json.dumps(config))
        wait_until(lambda: self.get("serviceaccounts", fields="metadata.name=default"))

    def kubectl(self, *args):
        env = self.lab.env
        cache = f"--cache-dir={self.lab.directory}/cache"
        return _run(env["KUBECTL"], cache, "--kubeconfig", env["KUBECONFIG"], "-n", self.namespace, *args)

    def create(self, manifest):
        self.lab.request("POST", self._path(f"{manifest['kind'].lower()}s", manifest["apiVersion"]), manifest)

    def get(self, kinds, labels="", fields=""):
        query = urlencode({"labelSelector": labels, "fieldSelector": fields})
        paths = (self._path(kind, "batch/v1" if kind == "jobs" else "v1") for kind in kinds.split(","))
        return [item for path in paths for item in self.lab.request("GET", f"{path}?{query}")["items"]]

    def wait(self, condition, timeout=120):
        """Wait for a condition that is costly to check, and so is checked less often than by `wait_until`."""
        return wait_until(lambda: condition() or time.sleep(0.3), timeout)

    def wait_for_log(self, text, count=1):
        """Wait until the controller has saved that many logs with the text."""
        runs = self.project.path / ".mulligan/runs"
        self.wait(lambda: sum(text in log.read_text() for log in runs.rglob("*.log")) >= count)

    def running_pod(self, labels):
        return self.wait(lambda: self.get("pods", labels, "status.phase=Running"))[0]

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.lab.request("POST", self._path(f"pods/{name}/eviction"), eviction)

    def resize(self, pod_name, memory):
        resources = {"requests": {"memory": memory}, "limits": {"memory": memory}}
        patch = {"spec": {"containers": [{"name": "main", "resources": resources}]}}
        self.kubectl("patch", "pod", pod_name, "--subresource=resize", "-p", json.dumps(patch))

    def start_sleeper(self, name, node, memory):
        """Start a pod that takes up memory on a node, and wait until it runs."""
        main = {
            "name": "main",
            "image": IMAGE,
            "command": ["sleep", "600"],
            "resources": {"limits": {"memory": memory}},
        }
        spec = {"nodeSelector": {"kubernetes.io/hostname": node}, "tolerations": [{"operator": "Exists"}]}
        metadata = {"name": name, "labels": {"sleeper": name}}
        self.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec | {"containers": [main]}})
        self.running_pod(f"sleeper={name}")

    def allow_nodes(self):
        self.kubectl("create", "clusterrole", self.namespace, "--verb=list", "--resource=nodes")
        account = f"--serviceaccount={self.namespace}:mulligan"
        self.kubectl("create", "clusterrolebinding", self.namespace, f"--clusterrole={self.namespace}", account)

    def start_spare(self, node):
        """Start a node for this test to break, which no other test may name. Its pool is `spot-NODE`."""
        self._spares.append(node)
        self.lab("start-node", node)

    def _path(self, resource, version="v1"):
        return f"/{'api' if version == 'v1' else 'apis'}/{version}/namespaces/{self.namespace}/{resource}"

    def settings(self, *paths, **container):
        """Return a pool's settings that mount the project's directory, so that a test can talk to its jobs."""
        volumes, mounts = self.host_paths(*paths)
        main = {"name": "main", "imagePullPolicy": "Never", "volumeMounts": mounts, **container}
        return {"patch": {"spec": {"dnsPolicy": "Default", "volumes": volumes, "containers": [main]}}}

    def host_paths(self, *paths):
        named = {f"host-{number}": path for number, path in enumerate(dict.fromkeys([str(self.project.path), *paths]))}
        volumes = [{"name": name, "hostPath": {"path": path}} for name, path in named.items()]
        return volumes, [{"name": name, "mountPath": path, "readOnly": path in paths} for name, path in named.items()]

    def jobs(self, jobs, ladder=("on-demand",), params=None, **pool_keys):
        """Write a jobs file for this cluster. `ladder` lists the pools, or maps each to keys of its own."""
        own = ladder if isinstance(ladder, dict) else {name: {} for name in ladder}
        pools = {
            name: {"backend": "kubernetes", **pool(name), **self.settings(), **pool_keys} | own[name] for name in own
        }
        defaults = {"image": IMAGE, "workdir": str(self.project.path), "ladder": list(ladder)}
        self.project.jobs(jobs, pools=pools, defaults=defaults, **({"params": params} if params else {}))

    def restore(self):
        for path in self._path("jobs", "batch/v1"), self._path("pods"):
            self.lab.request("DELETE", path, {"gracePeriodSeconds": 0, "propagationPolicy": "Background"})
        for node in self._spares:
            self.lab("kill-node", node)
            self.kubectl("delete", "node", node, "--ignore-not-found")


def pool(name):
    spot = {"spot": True, "tolerations": "spot=true:NoSchedule"} if name.startswith("spot") else {}
    return {"node_selector": {"pool": name}, **spot}


def _run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


@contextmanager
def _shared_lab(meeting_place):
    """Yield the lab's directory. The first process to come starts it, and takes it down once the others have left."""
    link = meeting_place / "k8s-lab"
    with open(meeting_place / "k8s-lab.users", "w") as users, ExitStack() as stack:
        fcntl.flock(users, fcntl.LOCK_SH)
        with open(SCRIPT) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not link.exists():
                prepare_lab("Kubernetes", SCRIPT, "install")
                directory = stack.enter_context(lab_directory(SCRIPT, "k8s-"))
                prepare_lab("Kubernetes", SCRIPT, "up", directory, K8S_LAB_NODE_GRACE="30s")
                link.unlink(missing_ok=True)
                link.symlink_to(directory)
                stack.callback(fcntl.flock, users, fcntl.LOCK_EX)
        yield link.resolve()


@pytest.fixture(scope="session")
def kubernetes_lab(tmp_path_factory):
    if os.geteuid() or not shutil.which("apt-get") or not os.path.exists("/sys/fs/cgroup/memory/tasks"):
        lab_is_unavailable("the Kubernetes lab needs root on Debian, with version 1 of cgroups")
    given = os.environ.get("K8S_LAB_DIR")
    own = tmp_path_factory.getbasetemp()
    meeting_place = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with nullcontext(given) if given else _shared_lab(meeting_place) as directory:
        yield Lab(directory)


@pytest.fixture
def cluster(kubernetes_lab, project, monkeypatch):
    cluster = Cluster(kubernetes_lab, project)
    project.env["KUBECONFIG"] = str(cluster.kubeconfig)
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    yield cluster
    project.close()
    cluster.restore()
