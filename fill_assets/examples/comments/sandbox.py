"""Builds a sandbox: a manifest, a SQLite catalog and a local table, with no server and no account."""

import json
import random
import secrets
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.table.snapshots import Snapshot
from pyroaring import BitMap

from fill_assets.advice import Advice, Option
from fill_assets.comments.read.plan import is_comment_key, list_archive
from fill_assets.comments.record import columns as c
from fill_assets.comments.record.copy import GIVEN_ATTACHMENTS, PART_SCHEMA, Unreadable, to_copy
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.record.shapes import CURRENT_SHAPE, attachments_json
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.commit.proposal import Change, propose
from fill_assets.errors import Refused
from fill_assets.examples.comments.synthetic import write_archive
from fill_assets.iceberg.answer import Kind
from fill_assets.iceberg.catalog import Catalog
from fill_assets.state.workdir import Sandbox, WorkDir
from fill_assets.storage.files import write_record
from resources.archive import Archive

Row = dict[str, Any]

ADDED_LATER = (*c.REFERENCE_ATTRIBUTES, c.REFERENCES, "subtype", c.DUPLICATES)
_FIRST_COLUMNS = (c.ID, c.DOCKET, c.AGENCY, c.DATE, "comment")
_OTHER_JOBS = ("text_content", "text_extraction_status", "pdf_extraction_results_json")
SCHEMA = pa.schema(
    (name, pa.int32() if name == c.DUPLICATES else pa.string())
    for name in (*_FIRST_COLUMNS, *(n for n in c.FILL_COLUMNS if n not in ADDED_LATER), *_OTHER_JOBS, *ADDED_LATER)
)
_OLD_FILES = 4
_NEVER_READ_AT_FIRST = ("first_name", "last_name", "organization", "category", c.ATTACHMENTS)
MOST_COMMENTS = 200_000
"""A sandbox is built in memory."""


def build_sandbox(work: WorkDir, archive: Archive | None, comments: int) -> Catalog:
    """From the objects of `archive`, or else from a synthetic archive of that many comments."""
    with work.new_sandbox() as root:
        if archive is None:
            _require_small(comments)
            write_archive(root / "archive", comments)
        source = archive or Archive(str(root / "archive"))
        listing = list_archive(source, PlanScope(), root / "listing.parquet", _require_small if archive else int)
        manifest = pq.read_table(listing, partitioning=None).sort_by("key")
        catalog = Catalog(Sandbox.table, sandbox_root=str(root))
        build_table(catalog, source, list(filter(is_comment_key, manifest["key"].to_pylist())))
        pq.write_table(manifest, work.manifest)
        listing.unlink()
        write_record(work.sandbox_record, Sandbox(str(root), source.location))
    return catalog


def _require_small(count: int) -> None:
    if count > MOST_COMMENTS:
        raise Refused(f"A sandbox takes at most {MOST_COMMENTS:,} objects. Give a smaller archive or fewer comments.")


def build_table(catalog: Catalog, archive: Archive, keys: list[str]) -> None:
    """Build the table as an older ETL would have left it.

    It has four old files without the later columns, a few of their rows replaced by the ETL, and one new file.
    """
    rows = _rows(archive, keys)
    if not rows:
        raise Refused(f"{archive.location} holds no readable comment.", Advice("Check {}.", Option("archive")))
    random.Random(0).shuffle(rows)
    recent, old = rows[: len(rows) // 8], rows[len(rows) // 8 :]
    old_schema = pa.schema(field for field in SCHEMA if field.name not in ADDED_LATER)
    catalog.client().create_namespace_if_not_exists(catalog.table.rpartition(".")[0])
    table = catalog.client().create_table(catalog.table, old_schema)
    files = [share for share in (old[start::_OLD_FILES] for start in range(_OLD_FILES)) if share]
    for index, share in enumerate(files):
        table.append(pa.Table.from_pylist([_aged(row, n, index == 0) for n, row in enumerate(share)], old_schema))
    with table.update_schema() as update:
        update.union_by_name(SCHEMA)

    paths = list(catalog.load().data_files)
    replaced = {path: BitMap(range(5, len(share), 40)) for path, share in zip(paths[:2], files, strict=False)}
    delete_rows(catalog, {path: positions for path, positions in replaced.items() if positions})
    recent += [files[index][at] for index, positions in enumerate(replaced.values()) for at in positions]
    if recent:
        table.refresh().append(pa.Table.from_pylist(recent, SCHEMA))


def delete_rows(catalog: Catalog, rows: dict[str, BitMap]) -> None:
    """Commit position deletes, as the ETL does when it replaces a row. For sandboxes only: it takes no lock."""
    state = catalog.load()
    with Sink(state) as sink:
        change = Change(deleted_rows=rows, net_rows=-sum(map(len, rows.values())))
        attempt = propose(sink, state, change, secrets.token_hex(8), {})
    if catalog.commit(state, Snapshot.model_validate(attempt.snapshot)).kind is not Kind.ACCEPTED:
        raise Refused(f"The sandbox's catalog did not take a commit to {state.name}. Build the sandbox again.")


def _rows(archive: Archive, keys: list[str]) -> list[Row]:
    """One complete row per comment, from its first key."""
    by_key: dict[str, Row] = {}

    def keep(key: str, etag: str, body: bytes) -> None:
        with suppress(Unreadable):
            row = dict(zip(PART_SCHEMA.names, to_copy(key, etag, body, CURRENT_SHAPE), strict=True))
            by_key[key] = row | {"comment": json.loads(body)["data"]["attributes"].get("comment")}

    archive.fetch(keys, keep, lambda key, reason: None)
    return list({by_key[key][c.ID]: by_key[key] for key in sorted(by_key)}.values())


def _aged(row: Row, number: int, oldest: bool) -> Row:
    aged = row | {c.ATTACHMENTS: attachments_json(json.loads(row[GIVEN_ATTACHMENTS] or "[]"), "s2")}
    if oldest:
        aged |= dict.fromkeys(_NEVER_READ_AT_FIRST)
    if number % 70 == 20:
        aged[c.DATE] = "2001-01-01T00:00:00Z"
    if number % 10 == 3:
        aged |= {"text_content": f"Text extracted for {row[c.ID]}", "text_extraction_status": "ok"}
    return aged
