"""An Iceberg REST catalog: an HTTP front on pyiceberg's SQLite catalog, with commits under a mutex."""

import json
import math
import threading

from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import CommitFailedException, NoSuchTableError
from pyiceberg.table import CommitTableRequest, Table
from pyiceberg.table.metadata import TableMetadataV3
from pyiceberg.table.update import AddSnapshotUpdate, UpgradeFormatVersionUpdate
from pyiceberg.typedef import IcebergBaseModel

from tests.support.http_server import Server

TOKEN, READ_ONLY_TOKEN = "catalog-token-0123456789", "read-only-token-0123456789"


def error(status, message="error", kind="Exception"):
    return status, {"error": {"message": message, "type": kind, "code": status}}


def as_json(metadata):
    """pyiceberg refuses to write v3, and would leave out the next row id of a new table."""
    stated = json.loads(IcebergBaseModel.model_dump_json(metadata))
    return {"next-row-id": 0} | stated if metadata.format_version >= 3 else stated


class CatalogWithV3(SqlCatalog):
    """Holds format v3 too. pyiceberg itself stays as it is, since the product runs in the same process."""

    @staticmethod
    def _write_metadata(metadata, io, metadata_path):
        if metadata.format_version < 3:
            SqlCatalog._write_metadata(metadata, io, metadata_path)
            return
        with io.new_output(metadata_path).create() as stream:
            stream.write(json.dumps(as_json(metadata)).encode())

    def _update_and_stage_table(self, table, identifier, requirements, updates):
        upgrade = UpgradeFormatVersionUpdate(format_version=3)
        if upgrade in updates and table.format_version < 3:
            metadata = TableMetadataV3(**as_json(table.metadata) | {"format-version": 3, "next-row-id": 0})
            table = Table(table.name(), metadata, table.metadata_location, table.io, self)
        others = tuple(update for update in updates if update != upgrade)
        staged = super()._update_and_stage_table(table, identifier, requirements, others)
        for update in others:  # What Java checks on v3, beyond the first row id.
            if isinstance(update, AddSnapshotUpdate) and staged.format_version >= 3:
                if update.snapshot.added_rows is None:
                    raise ValueError("Cannot add a snapshot without added-rows")
                if update.snapshot.sequence_number <= table.metadata.last_sequence_number:
                    raise ValueError("Cannot add snapshot with sequence number older than last sequence number")
        return staged


class RestFront(Server):
    def __init__(self, folder, warehouse, storage):
        folder.mkdir(parents=True, exist_ok=True)
        self.catalog = CatalogWithV3("front", uri=f"sqlite:///{folder}/catalog.db", warehouse=warehouse, **storage)
        self.catalog.create_namespace_if_not_exists("default")
        self.warehouse = warehouse
        self.vend = lambda: storage
        self.admits = lambda request: request.token in (TOKEN, READ_ONLY_TOKEN)
        self.on_commits = []
        """Functions that each take the place of one commit. They get `apply`, and return the answer."""
        self.on_loads = []
        """Answers that each take the place of one load."""
        self.config = {"defaults": {}, "overrides": {}}
        self.like_nessie = False
        """It then shows one snapshot, with no parent, and sets gc.enabled=false."""
        self._mutex = threading.Lock()

    def environment(self):
        return {"R2_CATALOG_URI": self.url, "R2_CATALOG_WAREHOUSE": "warehouse", "R2_CATALOG_TOKEN": TOKEN}

    def answer(self, request):
        if not self.admits(request):
            return error(401, f"token {request.token} has expired")
        match request.method, request.path.strip("/").split("/")[1:]:
            case "GET", ["config"]:
                return 200, self.config
            case "GET", ["namespaces"]:
                return 200, {"namespaces": [] if request.query.get("parent") else self.catalog.list_namespaces()}
            case _, ["namespaces", namespace]:
                return 200, {"namespace": [namespace], "properties": {}}
            case "GET", ["namespaces", namespace, "tables"]:
                tables = self.catalog.list_tables(namespace)
                return 200, {"identifiers": [{"namespace": [space], "name": name} for space, name in tables]}
            case "GET" | "HEAD", ["namespaces", namespace, "tables", name]:
                if self.on_loads and request.method == "GET":
                    return self.on_loads.pop(0)
                return self._load((namespace, name), only_refs=request.query.get("snapshots") == "refs")
            case "POST", ["namespaces", namespace, "tables", name]:
                if request.token == READ_ONLY_TOKEN:
                    return error(403, "forbidden")
                step = self.on_commits.pop(0) if self.on_commits else lambda apply: apply()
                return step(lambda: self._commit((namespace, name), request.body))
        return error(404)

    def _load(self, identifier, only_refs):
        try:
            table = self.catalog.load_table(identifier)
        except NoSuchTableError:
            return error(404, "no such table")
        return 200, {**self._described(table, only_refs), "config": self.vend()}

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
                return 200, self._described(self.catalog.commit_table(table, request.requirements, request.updates))
            except CommitFailedException as conflict:
                return error(409, str(conflict))
            except ValueError as invalid:
                return error(400, str(invalid))

    def _described(self, table, only_refs=False):
        metadata = as_json(table.metadata)
        if only_refs or self.like_nessie:
            heads = {ref["snapshot-id"] for ref in metadata["refs"].values()}
            for part in ("snapshots", "snapshot-log"):
                metadata[part] = [each for each in metadata[part] if each["snapshot-id"] in heads]
        if self.like_nessie:
            metadata["properties"]["gc.enabled"] = "false"
            for snapshot in metadata["snapshots"]:
                snapshot.pop("parent-snapshot-id", None)
        return {"metadata-location": table.metadata_location, "metadata": metadata}
