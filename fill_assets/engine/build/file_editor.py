"""Applies the changes to one data file, by copying its chunks or by writing rows, and verifies what was stored."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
from pyiceberg.schema import Schema, index_by_id

from fill_assets.engine.build import apply, chunk_copier, lineage_check, second_reader, verify
from fill_assets.engine.build.file_changes import FileChanges
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.digest import fingerprint
from fill_assets.engine.prepare.batches import is_replaced_whole
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.iceberg.lineage import with_lineage
from fill_assets.iceberg.positions import to_text
from fill_assets.iceberg.rows import read_rows
from fill_assets.parquet.compact import NotUnderstood
from fill_assets.state.build import Edit


def edit_file(sink: Sink, changes: FileChanges) -> tuple[Edit, int]:
    """Return the edit, and how many of the changes it made or found superseded."""
    edit, changed = _edit(sink, changes)
    order = _sort_order_kept(changes)
    outputs = [replace(output, sort_order_id=order) for output in edit.outputs]
    written = edit.written_positions()
    lineage = lineage_check.require_kept(changes.state, changes.path, written, changes.positions, outputs)
    return replace(edit, outputs=outputs, erases=changes.erases, lineage=lineage), changed


def _sort_order_kept(changes: FileChanges) -> int | None:
    """The file's sort order, unless a column of it changes. Both ways of writing keep the rows in order."""
    order = changes.state.table.sort_orders().get(changes.file.sort_order_id)  # type: ignore[arg-type]
    changed = index_by_id(Schema(*(f for f in changes.state.schema.fields if f.name in changes.columns)))
    return None if order is None or any(field.source_id in changed for field in order.fields) else order.order_id


def _edit(sink: Sink, changes: FileChanges) -> tuple[Edit, int]:
    live = changes.state.live(changes.path)
    must_go = changes.erases and changes.copy_on_write
    if not (must_go or is_replaced_whole(len(changes.positions & live), len(live), changes.copy_on_write)):
        return _write_rows(sink, changes, False, "few of its rows change")
    if changes.copy_on_write and len(live) < changes.file.record_count:
        return _write_rows(sink, changes, True, "it has deleted rows, and no delete file may be written")
    if 2 * len(live) < changes.file.record_count:
        return _write_rows(sink, changes, True, "most of its rows are deleted")
    try:
        return chunk_copier.copy_file(sink, changes)
    except NotUnderstood as why:
        return _write_rows(sink, changes, True, str(why))


def _write_rows(sink: Sink, changes: FileChanges, whole: bool, why: str) -> tuple[Edit, int]:
    state = changes.state
    planned = changes.positions
    live = state.live(changes.path)
    written = live if whole else planned & live
    expectation = verify.Expectation(changes.columns)

    def filled_rows() -> Iterator[pa.RecordBatch]:
        rows = read_rows(state, changes.file, written)
        for aligned in apply.align(rows, changes.tables([*changes.spec.identity, *changes.columns])):
            verify.require_identity(aligned, changes.spec.identity)
            expectation.add(aligned)
            yield apply.apply(aligned, changes.columns)

    outputs = sink.write(with_lineage(filled_rows(), state, changes.path, written, planned), state.schema, changes.file)
    digests = expectation.digests
    Verdict.compare("count", f"{len(written):,} rows read", f"{len(digests):,} rows read", NOTHING_COMMITTED).require()
    verify.require_read_back(sink, state, outputs, digests, expectation.nulls)
    second_reader.require_carried(state, changes.file, written, outputs, dict.fromkeys(changes.columns, planned))
    way = f"rows: {why}"
    edit = Edit(changes.path, whole, to_text(written), to_text(planned), outputs, fingerprint(digests), way=way)
    return edit, expectation.changed + len(planned - live)
