"""The rows that one snapshot shows and another does not, found by position and read as digests."""

import json
from collections.abc import Callable, Collection, Iterator

import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets.engine.digest import MODULUS, Digests, digest_rows, fingerprint, joined
from fill_assets.executor import in_order
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.build import DigestKind


def only_in(state: TableState, other: TableState) -> dict[str, BitMap]:
    """For each data file, the positions live in `state` and not in `other`."""
    differences = ((path, state.live(path) - other.live(path)) for path in state.data_files.among(state.touched(other)))
    return {path: positions for path, positions in differences if positions}


def file_digests(
    state: TableState, file: DataFile, positions: BitMap | None = None, kind: DigestKind = DigestKind.CURRENT
) -> Digests:
    return joined(digest_rows_by(kind, rows.batch) for rows in read_rows(state, file, positions))


def digests_at(
    state: TableState, positions: dict[str, BitMap], kind: DigestKind = DigestKind.CURRENT
) -> Iterator[Digests]:
    return in_order(lambda path: file_digests(state, state.data_files[path], positions[path], kind), positions)


def net_fingerprint(
    before: TableState,
    after: TableState,
    unread: Collection[str],
    kind: DigestKind,
    total: Callable[[Digests], int] = fingerprint,
) -> int:
    """The fingerprint of the added rows, less that of the removed ones. Rows that only moved cancel."""
    added = only_in(after, before)
    removed = {path: rows for path, rows in only_in(before, after).items() if path not in unread}
    gained = sum(map(total, digests_at(after, added, kind)))
    lost = sum(map(total, digests_at(before, removed, kind)))
    return (gained - lost) % MODULUS


def digest_rows_by(kind: DigestKind, batch: pa.RecordBatch) -> Digests:
    if kind == DigestKind.CELLS_AS_TEXT:
        columns = [_as_text(values) for values in batch.columns]
        fields = [field.with_type(values.type) for field, values in zip(batch.schema, columns, strict=True)]
        batch = pa.record_batch(columns, pa.schema(fields))
    return digest_rows(batch)


def _as_text(values: pa.Array) -> pa.Array:
    kind = values.type
    if pa.types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(values.indices, _as_text(values.dictionary))
    if pa.types.is_large_string(kind) or pa.types.is_string(kind) or pa.types.is_large_binary(kind):
        return values
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return values.cast(pa.large_string())
    if pa.types.is_floating(kind):
        return _as_text(values.cast(pa.float64()).view(pa.int64()))
    if pa.types.is_temporal(kind):
        return _as_text(values.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    spelled = (None if value is None else json.dumps(value, default=str) for value in values.to_pylist())
    return pa.array(spelled, pa.large_string())
