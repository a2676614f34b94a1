"""An Iceberg REST catalog: an HTTP front on pyiceberg's SQLite catalog, with commits under a mutex."""

import json
import math
import threading

from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import CommitFailedException, NoSuchTableError
from pyiceberg.table import CommitTableRequest

from tests.support.http_server import Server

TOKEN, READ_ONLY_TOKEN = "catalog-token-0123456789", "read-only-token-0123456789"


def error(status, message="error", kind="Exception"):
    return status, {"error": {"message": message, "type": kind, "code": status}}


class RestFront(Server):
    def __init__(self, folder, warehouse, storage):
        folder.mkdir(parents=True, exist_ok=True)
        self.catalog = SqlCatalog("front", uri=f"sqlite:///{folder}/catalog.db", warehouse=warehouse, **storage)
        self.catalog.create_namespace_if_not_exists("default")
        self.warehouse = warehouse
        self.vend = lambda: storage
        self.on_commits = []
        """Functions that each take the place of one commit. They get `apply`, and return the answer."""
        self.on_loads = []
        """Answers that each take the place of one load."""
        self._mutex = threading.Lock()

    def environment(self):
        return {"R2_CATALOG_URI": self.url, "R2_CATALOG_WAREHOUSE": "warehouse", "R2_CATALOG_TOKEN": TOKEN}

    def answer(self, request):
        if request.token not in (TOKEN, READ_ONLY_TOKEN):
            return error(401, f"token {request.token} has expired")
        match request.method, request.path.strip("/").split("/")[1:]:
            case "GET", ["config"]:
                return 200, {"defaults": {}, "overrides": {}}
            case "GET", ["namespaces"]:
                return 200, {"namespaces": [] if request.query.get("parent") else self.catalog.list_namespaces()}
            case _, ["namespaces", namespace]:
                return 200, {"namespace": [namespace], "properties": {}}
            case "GET", ["namespaces", namespace, "tables"]:
                tables = self.catalog.list_tables(namespace)
                return 200, {"identifiers": [{"namespace": [space], "name": name} for space, name in tables]}
            case "GET" | "HEAD", ["namespaces", namespace, "tables", name]:
                return (
                    self.on_loads.pop(0) if self.on_loads and request.method == "GET" else self._load((namespace, name))
                )
            case "POST", ["namespaces", namespace, "tables", name]:
                if request.token == READ_ONLY_TOKEN:
                    return error(403, "forbidden")
                step = self.on_commits.pop(0) if self.on_commits else lambda apply: apply()
                return step(lambda: self._commit((namespace, name), request.body))
        return error(404)

    def _load(self, identifier):
        try:
            table = self.catalog.load_table(identifier)
        except NoSuchTableError:
            return error(404, "no such table")
        return 200, {**_described(table), "config": self.vend()}

    def _commit(self, identifier, body):
        stated = {**json.loads(body), "identifier": {"namespace": identifier[:1], "name": identifier[1]}}
        request = CommitTableRequest.model_validate(stated)
        with self._mutex:
            try:
                table = self.catalog.load_table(identifier)
                for update in stated["updates"]:  # As Java's and Rust's catalogs do.
                    if (
                        update.get("snapshot", {}).get("timestamp-ms", math.inf)
                        < table.metadata.last_updated_ms - 60_000
                    ):
                        return error(400, "the snapshot is older than the table's last update")
                return 200, _described(self.catalog.commit_table(table, request.requirements, request.updates))
            except CommitFailedException as conflict:
                return error(409, str(conflict))
            except ValueError as invalid:
                return error(400, str(invalid))


def _described(table):
    return {"metadata-location": table.metadata_location, "metadata": json.loads(table.metadata.model_dump_json())}
