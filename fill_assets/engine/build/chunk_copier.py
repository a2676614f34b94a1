"""Replaces a file by one with the same row groups, in which only the chunks with a changed cell are encoded."""

import io
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fill_assets.engine.build import apply, second_reader, verify
from fill_assets.engine.build.file_changes import FileChanges
from fill_assets.engine.build.fragment import write_group, writer_options
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.digest import fingerprint, placed
from fill_assets.engine.prepare.fill_file import is_changed
from fill_assets.engine.reconcile.chunks import Place, chunks_of, copied_hash, differing_in_store
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.iceberg import lineage, multipart
from fill_assets.iceberg.lineage import Lineage
from fill_assets.iceberg.metrics import count_nans, keep_what_is_borne_out, leaves
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.positions import every, to_text
from fill_assets.iceberg.projection import every_id, field_id
from fill_assets.iceberg.range_cache import local_disk
from fill_assets.iceberg.rows import StoredFile, opened
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import splice
from fill_assets.parquet.compact import NotUnderstood
from fill_assets.parquet.footer import Column, Element, Footer, identified, numbered_schema
from fill_assets.parquet.segments import Reader, Segments, reader_of
from fill_assets.state.build import COPIED, IN_STORE, Edit


@dataclass(frozen=True)
class Slot:
    name: str
    field_id: int
    column: Column
    """As the new footer states it."""
    original: Column | None
    """The original's column, if its chunks can stand under that statement."""


def encode(rows: pa.Table, table_properties: Mapping[str, str]) -> tuple[io.BytesIO, Footer]:
    """Rows as a Parquet file of one row group, in memory."""
    out = io.BytesIO()
    with pq.ParquetWriter(out, rows.schema, **writer_options(rows, table_properties)) as writer:
        if rows.num_rows:
            write_group(writer, rows)
    return out, Footer.read(out)


def _slots(state: TableState, file: StoredFile, footer: Footer, changed: Collection[str]) -> list[Slot]:
    """A column that the table has dropped is left out, as is one that the file lacks and that does not change."""
    empty = pa.schema(field for field in state.arrow_schema if field.name in changed).empty_table()
    fresh = {column.name.decode(): column for column in encode(empty, state.table.properties)[1].columns}
    lacks_ids = not any(Element.FIELD_ID in column.elements[0] for column in footer.columns)
    numbered, found = numbered_schema(footer) if lacks_ids else None, []
    for field in state.schema.fields:
        original = None
        if (index := file.places.get(field.field_id)) is not None:
            original = footer.columns[index]
            if numbered:
                if "uint64" in str(numbered.field(index).type):  # With a field id, iceberg-rust refuses it.
                    raise NotUnderstood("it has no field ids, and a type that Iceberg lacks")
                ids = zip(every_id(numbered.field(index)), every_id(file.schema.field(index)), strict=True)
                original = identified(footer, index, list(ids))
            original = original.named(field.name)
        if column := fresh.get(field.name, original):
            alike = original is not None and (original.elements, original.orders) == (column.elements, column.orders)
            found.append(Slot(field.name, field.field_id, column, original if alike else None))
    return found


def _lineage_slots(state: TableState) -> list[Slot]:
    """The columns that follow the table's own in format v3. They are always encoded."""
    if not state.is_v3:
        return []
    columns = encode(lineage.COLUMNS.empty_table(), state.table.properties)[1].columns
    return [Slot(f.name, field_id(f) or 0, column, None) for f, column in zip(lineage.COLUMNS, columns, strict=True)]


def _lineage_by_group(original: StoredFile, changes: FileChanges) -> Iterator[dict[str, splice.Part]]:
    kept = Lineage.stored_in(original).inheriting(changes.state, changes.path).with_changes_at(changes.positions)
    start = 0
    for group in original.groups:
        yield _as_parts(kept[start : start + group.num_rows].as_columns(), changes.state)
        start += group.num_rows


MOST_ENCODED_BYTES = 192 << 20
"""The changed columns of one row group are held in memory at once."""
_TOO_LARGE = "the changed columns of a row group are too large to hold"


def copy_file(sink: Sink, changes: FileChanges) -> tuple[Edit, int]:
    """Write and verify the new file. Raise NotUnderstood, with nothing stored, if its rows must be rewritten."""
    state, expectation = changes.state, verify.Expectation(changes.columns)
    with opened(state, changes.file) as original, original.cache.path.open("rb") as content:
        if changes.fill.decoded_bytes(changes.path, changes.columns) > MOST_ENCODED_BYTES * len(original.groups):
            raise NotUnderstood(_TOO_LARGE)
        footer = Footer.read(content)
        slots = _slots(state, original, footer, changes.columns) + _lineage_slots(state)
        lineages = _lineage_by_group(original, changes) if state.is_v3 else repeat({})
        may_be_copied = changes.copy_in_store and not state.store.on_disk(changes.path)
        original_tag = state.store.tag(changes.path) if may_be_copied else None
        original.cache.fetch([] if changes.copy_in_store else [range(original.cache.size)])
        nans, groups = Counter[int](), [group.num_rows for group in original.groups]
        with tempfile.TemporaryFile() as fresh:
            writer = splice.Writer(fresh, footer, [slot.column for slot in slots], keeps=True)
            stream, copied = sink.watched(_applied(original, changes, expectation, nans)), list[Place]()
            with sink.decoding, local_disk():
                for group, rows in enumerate(groups):
                    parts = _encoded(stream, rows, slots, changes) | next(lineages)
                    for slot in slots:
                        if slot.name not in parts and slot.original:
                            parts[slot.name] = splice.Part(content, footer, group, slot.original)
                            copied.append((slot.field_id, group))
                    writer.add_group([parts.pop(slot.name) for slot in slots])
                next(stream, None)  # Lets go of the last slice.
                writer.close()
            path, trusted, why_not = _stored(sink, changes, original, writer.segments, reader_of(fresh))

        tag = state.store.tag(path)
        size = writer.segments.size
        chunks = None
        with opened(state, NewFile(path, sum(groups), size, []).entry(beside=changes.file), counted=False) as new:
            _require_same(groups, [group.num_rows for group in new.groups], "count", "row groups of {} rows")
            if trusted:
                altered = differing_in_store(original, new, copied, trusted)
                _require_same(original_tag, state.store.tag(changes.path), "digest", "an original with the tag {}")
            else:
                chunks, found = chunks_of(original, copied), chunks_of(new, copied)
                altered = [place for place in copied if place not in found or found[place] != chunks.get(place)]
            _require_same([], altered[:1], "digest", "copied chunks that differ, by field id and row group: {}")
            known_nans = {**(changes.file.nan_value_counts or {}), **nans}
            output = NewFile.describe(state, path, size, tag, new.footer, known_nans, state.schema)
            carried = leaves(field for field in state.arrow_schema if field.name not in changes.columns)
            keep_what_is_borne_out(output, changes.file, (field_id(leaf) or 0 for leaf in carried), state.schema)
            with sink.decoding:
                read = verify.checking_nan_counts(output, sink.watched(_read_back(new, changes)))
                verify.require_rows(read, expectation.digests, expectation.nulls)

    positions = every(output.rows)
    ids = [slot.field_id for slot in slots if slot.name in changes.columns or slot.original is None]
    changed = dict.fromkeys(changes.columns, changes.positions)
    second_reader.require_carried(state, changes.file, positions, [output], changed, changes.columns)
    edit = Edit(
        changes.path,
        True,
        to_text(positions),
        to_text(changes.positions),
        [output],
        fingerprint(placed(expectation.digests)),
        way=IN_STORE if trusted else COPIED,
        not_in_store=why_not,
        encoded=ids,
        copied_hash=None if chunks is None else copied_hash(chunks, ids),
    )
    return edit, expectation.changed


def _stored(
    sink: Sink, changes: FileChanges, original: StoredFile, segments: Segments, fresh: Reader
) -> tuple[str, list[range], str | None]:
    """The new file's path, the ranges of it that the store copied, and why it could not if it was asked to."""
    why_not, cache = None, original.cache
    if changes.copy_in_store and not (why_not := multipart.why_not(changes.state.store, changes.path)):
        try:
            if any(map(segments.kept_range, segments.parts(multipart.part_size(segments.size)))):
                return *sink.assemble(changes.file, segments, cache.read, fresh), None
        except multipart.CannotCopy as refusal:
            why_not = str(refusal)
    cache.fetch([range(cache.size)])
    with cache.path.open("rb") as content:
        path, _ = sink.put(lambda out: segments.write(out, reader_of(content), fresh), changes.file)
    return path, [], why_not


def _applied(
    original: StoredFile, changes: FileChanges, expectation: verify.Expectation, nans: Counter[int]
) -> Iterator[tuple[pa.RecordBatch, set[str]]]:
    """The changed columns of every row, deleted or not, and which of them change in each slice."""
    rows = original.rows(np.arange(changes.file.record_count), changes.columns)
    for aligned in apply.align(rows, changes.tables(changes.columns)):
        expectation.add(aligned)
        touched = {name for name in changes.columns if is_changed(aligned.changes, name).any()}
        batch = apply.apply(aligned, changes.columns)
        nans.update(count_nans(batch.schema, batch.columns))
        yield batch, touched


def _encoded(
    stream: Iterator[tuple[pa.RecordBatch, set[str]]], rows: int, slots: list[Slot], changes: FileChanges
) -> dict[str, splice.Part]:
    """The next row group's columns that cannot be copied."""
    names = {slot.name for slot in slots if slot.original is None}
    batches = []
    size = 0
    while rows > 0:
        batch, touched = next(stream)
        batches.append(batch)
        names |= touched
        rows -= batch.num_rows
        size += batch.nbytes
        if size > MOST_ENCODED_BYTES:
            raise NotUnderstood(_TOO_LARGE)
    if not (ordered := [name for name in changes.columns if name in names]):
        return {}
    return _as_parts(pa.Table.from_batches(batches).select(ordered), changes.state)


def _as_parts(rows: pa.Table, state: TableState) -> dict[str, splice.Part]:
    content, footer = encode(rows, state.table.properties)
    columns = zip(rows.column_names, footer.columns, strict=True)
    return {name: splice.Part(content, footer, 0, column) for name, column in columns}


def _read_back(new: StoredFile, changes: FileChanges) -> Iterator[pa.RecordBatch]:
    """The changed columns as they were stored, checking the key of each changed row against prepare's on the way."""
    identity = changes.spec.identity
    rows = new.rows(np.arange(changes.file.record_count), [*identity, *changes.columns])
    for aligned in apply.align(rows, changes.tables(identity)):
        verify.require_identity(aligned, identity)
        yield aligned.rows.batch.select(changes.columns)


def _require_same(expected: object, found: object, check: str, words: str) -> None:
    Verdict.compare(check, words.format(expected), words.format(found), NOTHING_COMMITTED).require()
