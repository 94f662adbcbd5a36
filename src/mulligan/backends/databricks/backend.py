"""The `databricks` backend. It has no limits of its own: a pool's `max` already holds its node type's size."""

from importlib.util import find_spec
from typing import ClassVar

from mulligan.backends.databricks.marks import Marks
from mulligan.backends.databricks.schema import SCHEMA
from mulligan.backends.protocol import Context
from mulligan.backends.remote import RemoteBackend, Service
from mulligan.backends.worker import Worker
from mulligan.model.errors import MulliganError
from mulligan.model.pools import BackendSchema


def require_the_sdk() -> None:
    if not (find_spec("databricks") and find_spec("databricks.sdk")):
        raise MulliganError("Databricks needs its SDK: pip install databricks-sdk")


class DatabricksBackend(RemoteBackend):
    schema: ClassVar[BackendSchema] = SCHEMA
    title = "Databricks"
    most_live = 1000  # Half of what a workspace can run at once.

    def __init__(self, context: Context) -> None:
        require_the_sdk()
        super().__init__(context)

    def open(self, worker: Worker) -> Service:
        from mulligan.backends.databricks.sites import Sites

        return Sites(self.context, worker)

    def forget(self, key: str) -> None:
        Marks(self.context.directory, key, self.context.is_read_only).discard()
