"""Connects to a catalog, loads the table, and sends one conditional commit."""

import difflib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

import requests
from pyiceberg import exceptions as iceberg
from pyiceberg.catalog import Catalog as IcebergCatalog
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.rest import Capability, RestCatalog
from pyiceberg.io import FileIO
from pyiceberg.table import Table, update
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.types import IcebergType
from pyiceberg.utils.config import Config
from sqlalchemy import URL

from fill_assets import secrecy
from fill_assets.advice import Advice, Option, Text
from fill_assets.errors import FillError, Outage, Refused, first_line, out_of_descriptors
from fill_assets.iceberg.answer import Answer, Kind, answer_to, is_forbidden, may_pass, remedy_for
from fill_assets.iceberg.encryption import require_encryption_as_asked
from fill_assets.iceberg.metadata_cache import MetadataCache
from fill_assets.iceberg.new_columns import FieldPath, adding, with_columns
from fill_assets.iceberg.obstacles import ANOTHER_ENGINE
from fill_assets.iceberg.store import Store
from fill_assets.iceberg.table_state import TableState
from fill_assets.iceberg.unloadable import why_unloadable
from fill_assets.storage import descriptors, retry
from fill_assets.storage.http import with_timeout

T = TypeVar("T")

_A_MOMENT = 1.0
_GIVEN = "the program's own"
_CANNOT_COMMIT = ("pyiceberg.catalog.bigquery_metastore", "pyiceberg.catalog.dynamodb")
"""The modules whose `commit_table` only raises NotImplementedError."""


class _RestCatalog(RestCatalog):
    def _create_session(self) -> requests.Session:
        return with_timeout(super()._create_session())


@dataclass
class Catalog:
    """One table of one catalog. It is sent to a worker without its secrets, which the worker has of its own."""

    table: str
    name: str | None = None
    sandbox_root: str | None = None
    _client: IcebergCatalog | None = field(default=None, repr=False, compare=False)
    _turn: "threading.RLock" = field(default_factory=threading.RLock, repr=False, compare=False)
    _cache: MetadataCache = field(default_factory=MetadataCache, repr=False, compare=False)
    _latest: tuple[float, TableState] | None = field(default=None, init=False, repr=False, compare=False)
    _named_by: Advice = field(default=Advice("{} or FILL_TABLE", Option("table")), repr=False, compare=False)
    _endpoint: retry.Endpoint = field(default_factory=retry.Endpoint, repr=False, compare=False)
    _storage: retry.Endpoint = field(default_factory=retry.Endpoint, repr=False, compare=False)

    @classmethod
    def of(cls, table: Table) -> "Catalog":
        """The catalog through which a program has loaded a table. The program's own client is left as it is."""
        secrecy.learn((client := table.catalog).properties)
        if isinstance(client, RestCatalog):
            client = copy(client)
            client._session = with_timeout(copy(client._session))
        return cls(".".join(table.name()), _GIVEN, _client=client, _endpoint=retry.Endpoint(has_answered=True))

    def beside(self, table: str, named_by: Option) -> "Catalog":
        """Another table, through the same connection."""
        return replace(
            self, table=table, _client=self.client(), _cache=MetadataCache(), _named_by=Advice("{}", named_by)
        )

    @property
    def label(self) -> str | None:
        """The name that a receipt stores. With None, later commands go by their own settings."""
        if self.name != _GIVEN:
            return self.name
        configured = Config().get_catalog_config(name := self.client().name)
        return name if configured and configured.items() <= self.client().properties.items() else None

    @property
    def uris(self) -> set[str]:
        """Its address as it is configured, and as its server gives it."""
        configured = {} if self.name == _GIVEN else self.configuration()[1]
        return {str(properties.get("uri")) for properties in (configured, self.client().properties)}

    def __reduce__(self) -> tuple[Any, ...]:
        if self.name == _GIVEN and self.label is None:
            raise Refused(
                Advice("With {}, each worker opens the catalog by its name.", Option("scheduler")),
                "Put it in pyiceberg's configuration, here and there, and load it by that name.",
            )
        return _on_a_worker, (type(self), self.table, self.label, self.sandbox_root)

    def client(self) -> IcebergCatalog:
        return self._client or self._read("reach the catalog", lambda client: client)

    def _connected(self) -> IcebergCatalog:
        with self._turn:
            if self._client is None:
                name, properties = self.configuration()
                secrecy.learn(properties)
                rest = properties.get("type", "rest") == "rest" and str(properties.get("uri")).startswith("http")
                self._client = _RestCatalog(name, **properties) if rest else load_catalog(name, **properties)
            return self._client

    @contextmanager
    def _asking(self) -> Iterator[IcebergCatalog]:
        """Threads take turns, since Hive's client has one connection. A REST client has a pool of them."""
        client = self._connected()
        with nullcontext() if isinstance(client, RestCatalog) else self._turn:
            yield client

    def _read(self, what: str, request: Callable[[IcebergCatalog], T]) -> T:
        def ask() -> T:
            with self._asking() as client:
                return request(client)

        return self._endpoint.ask(what, ask, may_pass)

    def _send(self, commit: Callable[[IcebergCatalog], object]) -> Answer:
        try:
            with self._asking() as client:
                commit(client)
        except Exception as error:  # Each kind of catalog has errors of its own.
            return answer_to(error)
        return Answer(Kind.ACCEPTED)

    def _alter(
        self,
        what: str,
        commit: Callable[[IcebergCatalog], object],
        is_done: Callable[[Table], bool],
        still_applies: Callable[[Table], bool],
    ) -> None:
        """Send a commit until the table shows it. Its requirements must let it land only once."""
        answer = Answer(Kind.UNSURE)
        for _ in retry.attempts(lambda: answer.wait):  # noqa: B023
            answer, table = self._send(commit), self.load().table
            if answer.kind is Kind.ACCEPTED or is_done(table):
                return
            if answer.kind in (Kind.REJECTED, Kind.FAULT) or not still_applies(table):
                raise Refused(f"Cannot {what} ({answer.cause}). {answer.remedy or 'Run the same command again'}.")
        raise Outage.of(what, answer.cause)

    def load(self) -> TableState:
        """The table as it is now."""
        asked, table = time.monotonic(), self._load_table()
        store = Store(_file_io(table), lambda: _file_io(self._load_table()), self._storage)
        state = TableState(table, store, table.current_snapshot(), self._cache, catalog=self)
        with self._turn:
            if self._latest is None or self._latest[0] <= asked:
                self._latest = (asked, state)
        return state

    def recent(self) -> TableState:
        """The table as it was a moment ago, for work whose commit depends on its snapshot anyway.

        A load costs as much as the table has snapshots.
        """
        latest = self._latest
        return latest[1] if latest and time.monotonic() - latest[0] < _A_MOMENT else self.load()

    def commit(
        self,
        state: TableState,
        snapshot: Snapshot,
        branch: str = "main",
        days: int = 0,
        properties: Mapping[str, str | None] = {},
    ) -> Answer:
        """Ask once for `snapshot` to follow its parent on main, or to begin a `branch` that lasts so many `days`.

        The table's `properties` are set in the same commit, or removed where they are None.
        pyiceberg's Transaction is avoided on purpose: its own retry of a conflict can bring deleted rows back.
        The snapshot is stamped with the present time, since a catalog may refuse one that is over a minute old.
        """
        stamp = max(int(time.time() * 1000), state.table.metadata.last_updated_ms)
        snapshot = snapshot.model_copy(update={"timestamp_ms": stamp})
        main, is_main = state.table.refs().get("main"), branch == "main"
        head = snapshot.parent_snapshot_id if is_main else None
        requirements = (
            update.AssertTableUUID(uuid=UUID(state.uuid)),
            update.AssertCurrentSchemaId.model_validate({"current-schema-id": snapshot.schema_id}),
            update.AssertRefSnapshotId.model_validate({"ref": branch, "snapshot-id": head}),
        )
        kept = main.model_dump() if main else {"type": "branch"}  # It keeps its retention settings.
        ref = kept if is_main else {"type": "branch", "max-ref-age-ms": days * 86_400_000}
        ref = {**ref, "ref-name": branch, "snapshot-id": snapshot.snapshot_id}
        set_ref = update.SetSnapshotRefUpdate.model_validate(ref)
        updates: list[update.TableUpdate] = [update.AddSnapshotUpdate(snapshot=snapshot), set_ref]
        for name, value in properties.items():
            if value is not None:
                updates.append(update.SetPropertiesUpdate(updates={name: value}))
            elif name in state.table.properties:
                updates.append(update.RemovePropertiesUpdate(removals=[name]))
        return self._send(lambda client: client.commit_table(state.table, requirements, tuple(updates)))

    def drop_branch(self, state: TableState, branch: str, head: int, with_snapshot: bool) -> None:
        """Drop a branch if it is still at `head`. No file is deleted."""
        requirements = (
            update.AssertTableUUID(uuid=UUID(state.uuid)),
            update.AssertRefSnapshotId.model_validate({"ref": branch, "snapshot-id": head}),
        )
        updates: list[update.TableUpdate] = [update.RemoveSnapshotRefUpdate.model_validate({"ref-name": branch})]
        if with_snapshot:
            updates.append(update.RemoveSnapshotsUpdate.model_validate({"snapshot-ids": [head]}))

        def is_at_head(table: Table) -> bool:
            return branch in table.refs() and table.refs()[branch].snapshot_id == head

        self._alter(
            f"drop the branch {branch}",
            lambda client: client.commit_table(state.table, requirements, tuple(updates)),
            is_done=lambda table: branch not in table.refs(),
            still_applies=is_at_head,
        )

    def add_columns(self, state: TableState, columns: Mapping[FieldPath, IcebergType]) -> None:
        """Add columns, provided that the schema is still that of `state`, and that their field ids are still unused.

        A column that was added and dropped meanwhile leaves the schema's id as it was, and its values in the files.
        """
        after = with_columns(state.table, columns).as_struct()
        schema_id, last_field_id = state.table.schema().schema_id, state.table.metadata.last_column_id
        updates, of_the_schema = adding(state.table, columns)._commit()
        requirements = (
            update.AssertTableUUID(uuid=UUID(state.uuid)),
            update.AssertLastAssignedFieldId.model_validate({"last-assigned-field-id": last_field_id}),
            *of_the_schema,
        )

        def is_as_it_was(table: Table) -> bool:
            return (table.schema().schema_id, table.metadata.last_column_id) == (schema_id, last_field_id)

        self._alter(
            f"add a column to {self.table}",
            lambda client: client.commit_table(state.table, requirements, updates),
            is_done=lambda table: table.schema().as_struct() == after,
            still_applies=is_as_it_was,
        )

    def require_fillable(self) -> None:
        """Refuse, before anything is built, what the table's own metadata does not show."""
        client = self.client()
        if isinstance(client, RestCatalog) and Capability.V1_UPDATE_TABLE not in client._supported_endpoints:
            raise Refused(f"The catalog of {self.table} offers no way to commit. Use the catalog that owns the table.")
        if type(client).commit_table.__module__ in _CANNOT_COMMIT:
            raise Refused(
                f"pyiceberg cannot commit through a {type(client).__name__}. Reach {self.table} through a REST catalog."
            )
        require_encryption_as_asked(_file_io(self._load_table()))

    def has(self, table: str) -> bool:
        try:
            return self._read(f"look for {table}", lambda client: client.table_exists(table))
        except FillError:
            raise
        except Exception as error:
            if is_forbidden(error) or isinstance(error, iceberg.NoSuchNamespaceError):
                return False
            raise Refused(f"Cannot look for {table} ({first_line(error)}). {remedy_for(error)}.") from None

    def _load_table(self) -> Table:
        try:
            return self._read(f"load {self.table}", lambda client: client.load_table(self.table))
        except FillError:
            raise
        except Exception as error:  # Each kind of catalog has errors of its own.
            raise (out_of_descriptors() if descriptors.are_used_up() else Refused(self._explain(error))) from None

    def _explain(self, error: Exception) -> Text:
        absent = iceberg.NoSuchTableError | iceberg.NoSuchNamespaceError | iceberg.NoSuchIdentifierError
        if isinstance(error, absent) or (isinstance(error, ValueError) and "." not in self.table):
            wording = "The catalog has no table {}. {}Name it as namespace.table with {}."
            return Advice(wording, self.table, self._other_tables(), self._named_by)
        if cause := why_unloadable(error):
            return f"Cannot load {self.table}: {cause}, which pyiceberg does not support. {ANOTHER_ENGINE}."
        return f"Cannot load {self.table} ({first_line(error)}). {remedy_for(error)}."

    def _other_tables(self) -> str:
        with suppress(Exception), self._asking() as client:  # A token may be allowed one table and no listing.
            names = [".".join(table) for space in client.list_namespaces()[:20] for table in client.list_tables(space)]
            if close := difflib.get_close_matches(self.table, names, cutoff=0.4):
                return f"The nearest names are {', '.join(close)}. "
        return ""

    def configuration(self) -> tuple[str, dict[str, Any]]:
        if self.sandbox_root:
            if not Path(self.sandbox_root).is_dir():
                raise Refused(f"This sandbox was built in {self.sandbox_root} and cannot move. Build a new one.")
            uri = URL.create("sqlite", database=f"{self.sandbox_root}/catalog.db").render_as_string()
            return "sandbox", {"type": "sql", "uri": uri, "warehouse": f"{self.sandbox_root}/warehouse"}
        if (configured := Config().get_catalog_config(name := str(self.name))) is None:
            raise Refused(f"pyiceberg's configuration has no catalog {name!r}. Add it to .pyiceberg.yaml.")
        return name, {key: v.strip() if isinstance(v, str) else v for key, v in configured.items()}


def _on_a_worker(kind: type[Catalog], table: str, name: str | None, sandbox_root: str | None) -> Catalog:
    """Reopen a pickled catalog. Each task connects anew, but need not read the manifests again."""
    cache = _cache_of(table, name, sandbox_root)
    endpoint, storage = retry.Endpoint(has_answered=True), retry.Endpoint(has_answered=True)
    return kind(table, name, sandbox_root, _cache=cache, _endpoint=endpoint, _storage=storage)


@lru_cache(2)
def _cache_of(*_table: str | None) -> MetadataCache:
    return MetadataCache()


def _file_io(table: Table) -> FileIO:
    secrecy.learn(table.io.properties)
    return table.io
