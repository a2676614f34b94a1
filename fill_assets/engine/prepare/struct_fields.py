"""Turns changes to fields of a struct into changes to the whole struct, which is all that a write or an undo sees."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from fill_assets.engine.cells import Mask, merged, not_null, pick, single
from fill_assets.engine.prepare.candidates import ROW
from fill_assets.iceberg.new_columns import FieldPath
from fill_assets.iceberg.positions import Indices
from fill_assets.state.spec import EXISTING, FillSpec

ReadExisting = Callable[[Indices, Sequence[str]], pa.Table]
"""Reads these columns of the rows with these numbers."""


def whole_structs(changes: dict[str, pa.Array], spec: FillSpec, held: ReadExisting) -> dict[str, pa.Array]:
    """The further columns of fill.parquet: each struct as it will be, with its siblings carried, and as it is."""
    found: dict[str, pa.Array] = {}
    for root in dict.fromkeys(path[0] for path in spec.fields):
        paths = {path: _changed(changes, ".".join(path)) for path in spec.fields if path[0] == root}
        if not (rows := np.logical_or.reduce(list(paths.values()))).any():
            continue
        new = old = single(held(changes[ROW].to_numpy()[rows], [root])[root])
        for path, changed in paths.items():
            cells = changes.get(".".join(path))
            new = _with_field(new, path[1:], None if cells is None else cells.filter(rows), changed[rows])
        found |= {name: pick(side, np.cumsum(rows) - 1, rows) for name, side in ((root, new), (EXISTING + root, old))}
    return found


def cannot_be_made(path: FieldPath, numbers: Indices, schema: pa.Schema, held: ReadExisting) -> Mask:
    """Where a struct on the way to the field is NULL, and has another field that is required."""
    kind, demanding = schema.field(path[0]).type, []
    for name in path[1:]:
        demanding.append(any(not field.nullable and field.name != name for field in kind))
        kind = kind.field(name).type
    stuck = np.zeros(len(numbers), bool)
    if any(demanding):
        cells = single(held(numbers, path[:1])[0])
        for name, demands in zip(path[1:], demanding, strict=True):
            stuck |= ~not_null(cells) & demands
            cells = cells.flatten()[cells.type.get_field_index(name)]
    return stuck


def _changed(changes: dict[str, pa.Array], name: str) -> Mask:
    stated = (not_null(changes[column]) for column in (name, EXISTING + name) if column in changes)
    return np.asarray(np.logical_or.reduce([np.zeros(len(changes[ROW]), bool), *stated]))


def _with_field(struct: pa.Array, path: FieldPath, new: pa.Array | None, changed: Mask) -> pa.Array:
    """A struct that was NULL is made, with its other fields NULL."""
    fields, place = struct.flatten(), struct.type.get_field_index(path[0])
    if len(path) > 1:
        fields[place] = _with_field(fields[place], path[1:], new, changed)
    else:
        cells = pa.nulls(len(struct), fields[place].type) if new is None else new
        fields[place] = merged(fields[place], np.arange(len(struct)), cells, changed)
    return pa.StructArray.from_arrays(fields, fields=list(struct.type), mask=pa.array(~(not_null(struct) | changed)))
