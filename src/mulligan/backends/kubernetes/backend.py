"""The `kubernetes` backend. It has no limits of its own, since an autoscaler may add larger nodes than today's."""

from importlib.util import find_spec
from typing import ClassVar

from mulligan.backends.kubernetes.schema import SCHEMA
from mulligan.backends.protocol import Context
from mulligan.backends.remote import RemoteBackend, Service
from mulligan.backends.worker import Worker
from mulligan.model.errors import MulliganError
from mulligan.model.pools import BackendSchema


class KubernetesBackend(RemoteBackend):
    schema: ClassVar[BackendSchema] = SCHEMA
    title = "Kubernetes"
    most_live = 2000  # Each is kept in the cluster's database.

    def __init__(self, context: Context) -> None:
        if find_spec("kubernetes") is None:
            raise MulliganError("The kubernetes backend needs its client: pip install kubernetes")
        super().__init__(context)

    def open(self, worker: Worker) -> Service:
        from mulligan.backends.kubernetes.sites import Sites

        return Sites(self.context, worker)

    def forget(self, key: str) -> None:
        from mulligan.backends.kubernetes.notes import NoteFile

        NoteFile(self.context.directory, key).discard()
