"""Digests rows in the way that a stored digest names, so that the two can be compared."""

import json

import pyarrow as pa

from fill_assets.engine.digest import Digests, digest_rows
from fill_assets.state.build import DigestKind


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
