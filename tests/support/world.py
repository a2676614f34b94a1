"""An archive, a table and a work directory, with the product's steps and the other writers' as methods."""

import copy
import os
import secrets
import shutil
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan, _dataframe_to_data_files
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record

from fill_assets.comments.read.chunks import chunks_of
from fill_assets.comments.read.plan import plan
from fill_assets.comments.read.reader import Limits, read_missing
from fill_assets.comments.record.scope import PlanScope
from fill_assets.engine.audit.auditor import audit
from fill_assets.examples.comments.sandbox import SCHEMA
from fill_assets.iceberg.catalog import Catalog
from fill_assets.plugin import catalog_of
from fill_assets.reporter import Reporter
from fill_assets.request import PrepareOptions, PreviewOptions, UndoOptions, WriteOptions, request_and
from fill_assets.service import Service
from fill_assets.settings import Settings
from fill_assets.state import receipt
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import BATCH_PROPERTY, PREPARE_PROPERTY, UNDO_PROPERTY, summary_property
from fill_assets.state.workdir import WorkDir
from resources.archive import Archive
from tests.support import comments, etl, other_writer
from tests.support.minio import REPOSITORY

TABLE = "default.comments"
ORDERS = pa.schema({"order_id": pa.int64(), "country": pa.string(), "channel": pa.string(), "note": pa.string()})
BOTH_WAYS = pytest.mark.parametrize("docket", [None, "PILOT"], ids=["replace-whole", "position-deletes"])


def sample(name):
    folder = REPOSITORY.parent / "shared" / "sample" / name
    if not folder.is_dir():
        pytest.skip(f"the sample archive {folder} is not beside this checkout")
    return folder


class World:
    name = TABLE

    def __init__(self, root):
        self.root = root
        self.work = WorkDir(root / "work")
        self.archive = Archive(str(root / "archive"))
        self.work.root.mkdir(parents=True)
        os.environ |= {"SPICY_REGS_CATALOG_LOCK": "a test", "FILL_ARCHIVE": self.archive.location}
        self.owner = self.connect()
        self.catalog = catalog_of(Settings(self.work.root), {})

    def connect(self):
        """Point the settings at a new catalog; return the client through which the test itself reaches it."""
        os.environ |= {
            "FILL_CATALOG": "local",
            "PYICEBERG_CATALOG__LOCAL__URI": f"sqlite:///{self.root}/catalog.db",
            "PYICEBERG_CATALOG__LOCAL__WAREHOUSE": str(self.root / "warehouse"),
        }
        client = Catalog(TABLE, "local").client()
        client.create_namespace("default")
        return client

    def orders(self, *files, schema=ORDERS, **options):
        """Turn to a table that holds no comments. Rows may be tuples, and may leave their last columns out."""
        self.name = os.environ["FILL_TABLE"] = "default.orders"
        self.catalog = catalog_of(Settings(self.work.root), {})
        rows = (
            [r if isinstance(r, dict) else dict(zip(schema.names, r, strict=False)) for r in file] for file in files
        )
        return self.create(*rows, schema=schema, **options)

    def column(self, name):
        """The values of a column, in the order of the table's first one."""
        rows = self.table.scan().to_arrow()
        return rows.sort_by(rows.column_names[0])[name].to_pylist()

    def elsewhere(self, name="elsewhere", with_fill=True):
        """Another machine on the same table, with copies of the parts and, by default, of fill/."""
        other = copy.copy(self)
        other.work = WorkDir(self.root / name)
        other.catalog = catalog_of(Settings(other.work.root), {})
        shutil.copytree(self.work.root, other.work.root, ignore=shutil.ignore_patterns("" if with_fill else "fill"))
        return other

    def publish(self, objects):
        for key, body in objects.items():
            path = Path(self.archive.location, key)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(body)
        return self

    def create(self, *files, schema=SCHEMA, **options):
        self.owner.create_table(self.name, schema, **options)
        for rows in files:
            self.append(rows)
        return self

    def standard(self, files=3, rows=12, **options):
        """Files of rows that all have something to fill, with their comments read."""
        tables = [[comments.standard_row(file, number) for number in range(rows)] for file in range(files)]
        self.before = comments.in_order(row for table in tables for row in table)
        return self.create(*tables, **options).read_for(self.before)

    def read_for(self, rows):
        """Publish and read the standard comment of each row."""
        ids = [row["comment_id"] for row in rows]
        return self.publish({comments.key(i): comments.standard_source(i) for i in ids}).read()

    def after(self, docket=None, rows=None):
        """The standard rows, or these, once the docket (by default everything) is filled."""
        rows = self.before if rows is None else rows
        return comments.in_order(comments.filled(r) if docket in (None, r["docket_id"]) else r for r in rows)

    def read(self, shape="s3"):
        plan(self.work, self.archive, None, shape, PlanScope())
        return self.read_planned(shape)

    def read_planned(self, shape="s3", archive=None):
        chunks, limits = chunks_of(self.work, shape), Limits(10**6, 0)
        list(read_missing(self.work, archive or self.archive, chunks, limits, Reporter()))
        return self

    def service(self):
        return Service(Settings(self.work.location), catalog=self.catalog)

    def prepare(self, docket=None, values=None, **options):
        """From the parts, unless the options name another source."""
        self.service().prepare(*request_and(PrepareOptions, {"docket": docket, "from": values, **options}))
        return receipt.require_current(self.work).receipt

    def write(self, **options):
        """One file a batch, unless told otherwise. Return the checks of each batch."""
        service = self.service()
        service.write(WriteOptions.of({"batch_bytes": 1, **options}))
        return service.verdicts

    def preview(self, branch="review", **options):
        return self.service().preview(PreviewOptions.of({"batch_bytes": 1, "branch": branch, **options})).preview

    def undo(self, batch, prepare_id=None, expected=None, **options):
        named = {"batch": batch, "prepare": prepare_id, "expected_snapshot": expected or self.snapshot_id}
        return self.service().undo(UndoOptions.of(named | options))

    def sweep(self, days=0, delete=False):
        return self.service().sweep(days, delete)

    def audit(self):
        return [verdict for _, _, verdict in audit(self.work, self.catalog.load())]

    @property
    def journal(self):
        return Journal(self.work, receipt.require_current(self.work).receipt.prepare_id)

    def states(self):
        return [batch.state for _, batch in sorted(self.journal.batches().items())]

    @property
    def table(self):
        return self.owner.load_table(self.name)

    @property
    def snapshot_id(self):
        return self.table.metadata.current_snapshot_id

    def rows(self):
        """As pyiceberg reads them."""
        return comments.in_order(self.table.scan().to_arrow().to_pylist())

    def commits(self):
        """The fill's commits in the table's history, oldest first: (prepare, batch, whether it is an undo)."""
        ours = [
            s
            for s in sorted(self.table.snapshots(), key=lambda s: s.sequence_number)
            if summary_property(s, PREPARE_PROPERTY)
        ]
        return [
            (
                summary_property(s, PREPARE_PROPERTY),
                int(summary_property(s, BATCH_PROPERTY)),
                bool(summary_property(s, UNDO_PROPERTY)),
            )
            for s in ours
        ]

    def stored(self):
        """Every file in the table's storage."""
        return set(self.catalog.load().store.listing(self.table.location()))

    def append(self, rows):
        table = self.table
        if table.format_version >= 3:
            other_writer.append(table, rows)
        else:
            table.append(pa.Table.from_pylist(rows, table.schema().as_arrow()))

    def add_file(self, rows, partition=(), **options):
        """Add Arrow rows as pyarrow stores them, with field ids and no bounds. pyiceberg's writer would alter some."""
        table = self.table
        path = f"{table.location()}/{secrets.token_hex(4)}.parquet"
        schema = pa.schema(table.schema().as_arrow().field(name) for name in rows.column_names)
        pq.write_table(rows.cast(schema), path, store_schema=False, store_decimal_as_integer=True, **options)
        return self.register(path, partition)

    def register(self, path, partition=(), rows=None):
        table, stored = self.table, pq.read_metadata(local := str(path).removeprefix("file://"))
        file = DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=str(path),
            file_format=FileFormat.PARQUET,
            partition=Record(*partition),
            record_count=rows or sum(stored.row_group(group).num_rows for group in range(stored.num_row_groups)),
            file_size_in_bytes=os.path.getsize(local),
        )
        file.spec_id = table.spec().spec_id
        with table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
            snapshot.append_data_file(file)
        return self

    def delete(self, *ids, key="comment_id"):
        rows = other_writer.rows_by_place(table := self.table, key)
        other_writer.delete_places(table, [place for place, row in rows.items() if row[key] in ids])

    def compact(self, paths=None, as_replace=False):
        """Rewrite files (all, by default) as one with pyiceberg, applying their deletes and shuffling their rows."""
        table = self.table
        tasks = [task for task in table.scan().plan_files() if not paths or task.file.file_path in paths]
        rows = ArrowScan(table.metadata, table.io, table.schema(), AlwaysTrue()).to_table(tasks)
        backwards = rows.take(pa.array(reversed(range(rows.num_rows)), pa.int64()))
        change = table.transaction()
        snapshot = change.update_snapshot().overwrite()
        for task in tasks:
            snapshot.delete_data_file(task.file)
        for file in _dataframe_to_data_files(table.metadata, backwards, table.io) if rows.num_rows else ():
            snapshot.append_data_file(file)
        if as_replace:
            other_writer.commit_as_replace(table, snapshot)
        else:
            snapshot.commit()
            change.commit_transaction()

    def roll_back(self, snapshot_id):
        self.table.manage_snapshots().rollback_to_snapshot(snapshot_id).commit()

    def expire(self):
        other_writer.expire(self.table)


class LakeWorld(World):
    def __init__(self, root, front, minio=None):
        self.front, self.minio = front, minio
        super().__init__(root)

    def connect(self):
        os.environ |= self.front.environment()
        return self.front.catalog

    @cached_property
    def duckdb(self):
        return etl.connect(self.front.url, self.minio)

    def sql(self, statement, *parameters):
        with self.duckdb.cursor() as db:
            return db.execute(statement.replace("TABLE", f"lake.{self.name}"), parameters).to_arrow_table().to_pylist()

    def rows(self):
        """As both pyiceberg and DuckDB read them."""
        rows = super().rows()
        assert comments.in_order(self.sql("SELECT * FROM TABLE")) == rows
        return rows

    def delete(self, *ids, key="comment_id"):
        self.sql(f"DELETE FROM TABLE WHERE {key} IN ({', '.join('?' * len(ids))})", *ids)

    def merge(self, *rows, key="comment_id"):
        """The ETL's upsert of whole rows."""
        with self.duckdb.cursor() as db:
            db.register("incoming", pa.Table.from_pylist(list(rows), self.table.schema().as_arrow()))
            db.execute(
                f"""MERGE INTO lake.{self.name} held USING incoming ON held.{key} = incoming.{key}
                    WHEN MATCHED THEN UPDATE WHEN NOT MATCHED THEN INSERT"""
            )
