"""Connects to a catalog, loads the table, and sends one conditional commit."""

import difflib
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import UUID

import requests
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog as IcebergCatalog
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.table import Table
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.table.update import (
    AddSnapshotUpdate,
    AssertCurrentSchemaId,
    AssertRefSnapshotId,
    AssertTableUUID,
    SetSnapshotRefUpdate,
)
from pyiceberg.utils.config import Config
from sqlalchemy import URL

from resources import secrecy
from resources.catalog.answer import Answer, Kind, answer_to, remedy_for
from resources.catalog.state import Immutables, TableState
from resources.catalog.store import Store
from resources.errors import FillError, Refused, first_line
from resources.http import with_back_off
from resources.settings import R2, Settings, required, variable

_ROW_DIGESTS = "etl_receipts"
_GIVEN = "the program's own"


class _RestCatalog(RestCatalog):
    def _create_session(self) -> requests.Session:
        session = super()._create_session()
        signed = str(self.properties.get("rest.sigv4-enabled")).lower() == "true"
        return session if signed else with_back_off(session, ("GET", "HEAD"))


@dataclass
class Catalog:
    """One table of one catalog. It is sent to a worker without its secrets, which the worker has of its own."""

    table: str
    name: str | None = None
    sandbox_root: str | None = None
    r2: dict[str, str | None] = field(default_factory=dict, repr=False, compare=False)
    """Values for the R2_CATALOG_ variables, where a Dagster resource has resolved them."""
    _client: IcebergCatalog | None = field(default=None, repr=False, compare=False)
    _known: Immutables = field(default_factory=Immutables, repr=False, compare=False)

    @classmethod
    def from_settings(cls, settings: Settings) -> "Catalog":
        sandbox = settings.work().sandbox()
        return cls(settings.table_name(), settings.catalog_name(), sandbox.root if sandbox else None)

    @classmethod
    def of(cls, table: Table) -> "Catalog":
        """The catalog through which a program has loaded a table."""
        secrecy.learn(table.catalog.properties)
        return cls(".".join(table.name()), _GIVEN, _client=table.catalog)

    @property
    def label(self) -> str | None:
        """What a receipt remembers it by. None says nothing: later commands then go by their own settings."""
        return None if self.sandbox_root or self.name == _GIVEN else self.name or R2

    @property
    def is_shared_r2(self) -> bool:
        """It is the catalog of the R2_CATALOG_ variables, whose other writers expect the lock to be taken."""
        uri = (self._r2("R2_CATALOG_URI") or "").rstrip("/")
        given = self._client and str(self._client.properties.get("uri")).rstrip("/")
        return bool(uri) and (self.label == R2 or (self.name == _GIVEN and given == uri))

    def _r2(self, name: str) -> str | None:
        return (self.r2.get(name) or "").strip() or variable(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.table, self.name, self.sandbox_root)

    def client(self) -> IcebergCatalog:
        if self._client is None:
            name, properties = self._configuration()
            secrecy.learn(properties)
            properties["py-io-impl"] = "pyiceberg.io.pyarrow.PyArrowFileIO"
            rest = properties.get("type", "rest") == "rest" and str(properties.get("uri")).startswith("http")
            self._client = _RestCatalog(name, **properties) if rest else load_catalog(name, **properties)
        return self._client

    def load(self) -> TableState:
        """The table as it is now."""
        table = self._load_table()
        store = Store(_file_io(table), lambda: _file_io(self._load_table()))
        return TableState(table, table.current_snapshot(), store, self._known)

    def commit(self, state: TableState, snapshot: Snapshot) -> Answer:
        """Ask once for `snapshot` to follow its parent.

        pyiceberg's Transaction is avoided on purpose: its own retry of a conflict can bring deleted rows back.
        The snapshot is stamped with the present time, since a catalog may refuse one that is over a minute old.
        """
        stamp = max(int(time.time() * 1000), state.table.metadata.last_updated_ms)
        snapshot = snapshot.model_copy(update={"timestamp_ms": stamp})
        main = state.table.refs().get("main")
        requirements = (
            AssertTableUUID(uuid=UUID(state.uuid)),
            AssertCurrentSchemaId.model_validate({"current-schema-id": snapshot.schema_id}),
            AssertRefSnapshotId.model_validate({"ref": "main", "snapshot-id": snapshot.parent_snapshot_id}),
        )
        branch = main.model_dump() if main else {"type": "branch"}  # It keeps its retention settings.
        updates = (
            AddSnapshotUpdate(snapshot=snapshot),
            SetSnapshotRefUpdate.model_validate({**branch, "ref-name": "main", "snapshot-id": snapshot.snapshot_id}),
        )
        try:
            self.client().commit_table(state.table, requirements, updates)
        except Exception as error:
            return answer_to(error)
        return Answer(Kind.ACCEPTED)

    def require_fillable(self, from_archive: bool) -> None:
        """Refuse, before anything is built, what the table's own metadata does not show."""
        if from_archive or self.is_shared_r2:
            self._require_the_etl_allows_it()

    def _require_the_etl_allows_it(self) -> None:
        namespace, _, name = self.table.rpartition(".")
        if self._has(twin := f"{namespace}_native.{name}"):
            raise Refused(
                f"{self.table} has a twin {twin}, which its ETL now writes instead, so nobody would read this fill. "
                "Fill the twin through its own ETL."
            )
        if name != _ROW_DIGESTS and self._has(sibling := f"{namespace}.{_ROW_DIGESTS}"):
            raise Refused(
                f"{self.table} has a sibling table {sibling}, so its ETL would refuse every row that a fill changes. "
                "Fill this table through its own ETL."
            )

    def _has(self, table: str) -> bool:
        try:
            return self.client().table_exists(table)
        except (iceberg.ForbiddenError, iceberg.NoSuchNamespaceError):
            return False
        except Exception as error:
            raise Refused(f"Cannot look for {table} ({first_line(error)}). {remedy_for(error)}.") from None

    def _load_table(self) -> Table:
        try:
            return self.client().load_table(self.table)
        except FillError:
            raise
        except Exception as error:  # Each kind of catalog has errors of its own.
            raise Refused(self._explain(error)) from None

    def _explain(self, error: Exception) -> str:
        if isinstance(error, iceberg.NoSuchTableError | iceberg.NoSuchNamespaceError | iceberg.NoSuchIdentifierError):
            return (
                f"The catalog has no table {self.table}. {self._other_tables()}Name it "
                f"as namespace.table with --table or FILL_TABLE."
            )
        return f"Cannot load {self.table} ({first_line(error)}). {remedy_for(error)}."

    def _other_tables(self) -> str:
        with suppress(Exception):  # A token may be allowed one table and no listing.
            client = self.client()
            names = [".".join(table) for space in client.list_namespaces()[:20] for table in client.list_tables(space)]
            if close := difflib.get_close_matches(self.table, names, cutoff=0.4):
                return f"The nearest names are {', '.join(close)}. "
        return ""

    def _configuration(self) -> tuple[str, dict[str, Any]]:
        if self.sandbox_root:
            if not Path(self.sandbox_root).is_dir():
                raise Refused(f"This sandbox was built in {self.sandbox_root} and cannot move. Build a new one.")
            uri = URL.create("sqlite", database=f"{self.sandbox_root}/catalog.db").render_as_string()
            return "sandbox", {"type": "sql", "uri": uri, "warehouse": f"{self.sandbox_root}/warehouse"}
        if self.name:
            if (configured := Config().get_catalog_config(self.name)) is None:
                raise Refused(f"pyiceberg's configuration has no catalog {self.name!r}. Add it to .pyiceberg.yaml.")
            return self.name, {name: v.strip() if isinstance(v, str) else v for name, v in configured.items()}
        if uri_of_r2 := self._r2("R2_CATALOG_URI"):
            return "r2", {
                "type": "rest",
                "uri": uri_of_r2,
                "warehouse": self._r2("R2_CATALOG_WAREHOUSE") or required("R2_CATALOG_WAREHOUSE", "the R2 catalog"),
                "token": self._r2("R2_CATALOG_TOKEN") or required("R2_CATALOG_TOKEN", "the R2 catalog"),
                "s3.region": "auto",
                "s3.connect-timeout": "30",
                "s3.request-timeout": "120",
            }
        raise Refused(
            "No catalog is configured. Set R2_CATALOG_URI, pass --catalog, or run `fill-comment-fields sandbox`."
        )


def _file_io(table: Table) -> PyArrowFileIO:
    """Files are always reached through pyarrow, whichever `py-io-impl` the catalog or the table names."""
    secrecy.learn(table.io.properties)
    return table.io if isinstance(table.io, PyArrowFileIO) else PyArrowFileIO(table.io.properties)
