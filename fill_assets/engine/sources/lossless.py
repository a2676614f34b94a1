"""Gives values a column's type where nothing is lost, and says why where something would be. No I/O.

There is one rule: a flat value is spelled as text and read as the type, and a nested one is typed member by member.
The casts here are short cuts that give the same result.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.engine.cells import Mask, decoded, merged, not_null, only, pick, single, spelled
from fill_assets.engine.sources import spelling
from fill_assets.iceberg.arrow_types import UnknownType, known_values
from fill_assets.iceberg.projection import assemble, children, conform, is_list, parts, plain
from fill_assets.names import matching_name

_WRAPPED_STRING = re.compile(rb'\{\s*"\$(?:oid|date|uuid|number(?:Int|Long|Double|Decimal))"\s*:\s*("[^"\\]*")\s*\}')
"""How MongoDB exports a value for which JSON has no type."""


class Typed(NamedTuple):
    values: pa.Array
    """NULL where a value is refused."""
    reasons: dict[int, str]
    """For each refused value, by its index."""


def typed(values: pa.Array, kind: pa.DataType) -> Typed:
    try:
        values = decoded(known_values(single(values)))
    except UnknownType as error:
        return _refuse_all(single(values), kind, str(error))
    if values.null_count == len(values):
        return Typed(pa.nulls(len(values), kind), {})
    if not pa.types.is_nested(kind):
        return _flat(values, kind)
    return _struct(values, kind) if pa.types.is_struct(kind) else _members(values, kind)


def one_by_one(values: pa.Array, kind: pa.DataType, convert: Callable[[Any], object]) -> Typed:
    """Convert each distinct value in Python. A ValueError refuses it."""
    distinct, cells, why = values.dictionary_encode(), [], {}
    for index, value in enumerate(distinct.dictionary.to_pylist()):
        try:
            cells.append(convert(value))
        except ValueError as error:
            cells.append(None)
            why[index] = str(error)
    indices = distinct.indices.fill_null(-1).to_numpy()
    refused = np.flatnonzero(np.isin(indices, list(why))).tolist()
    return Typed(pa.array(cells, kind).take(distinct.indices), {at: why[indices[at]] for at in refused})


def refusing(result: Typed, withheld: Mask, reason: str) -> Typed:
    """Add the reason for the values that were withheld from typing, and so are NULL in the result."""
    return Typed(result.values, result.reasons | dict.fromkeys(np.flatnonzero(withheld).tolist(), reason))


def optional_fields(kind: pa.DataType) -> pa.DataType:
    """Let any field of a struct be left out, at any depth."""
    if not pa.types.is_struct(kind):
        return kind
    return pa.struct(field.with_type(optional_fields(field.type)).with_nullable(True) for field in kind)


def json_text(raw: msgspec.Raw | None) -> str | None:
    """Spell a JSON value as a CSV file would hold it. A number keeps its digits, since it never becomes a float."""
    content = b"null" if raw is None else bytes(raw)
    if content[:1] == b"{" and (wrapped := _WRAPPED_STRING.fullmatch(content)):
        content = wrapped[1]
    return None if content == b"null" else msgspec.json.decode(content) if content[:1] == b'"' else content.decode()


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind))


def matches(text: pa.Array, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(text, pattern).fill_null(False))


def respelled(text: pa.Array, chosen: Mask, respell: Callable[[str], str]) -> pa.Array:
    if not len(at := np.flatnonzero(chosen)):
        return text
    cells = pa.array(map(respell, text.take(at).to_pylist()), text.type)
    return merged(text, at, cells, np.ones(len(at), bool))


def _refuse_all(values: pa.Array, kind: pa.DataType, reason: str | None = None) -> Typed:
    reason = reason or f"a value of the type {values.type} does not fit the column"
    return refusing(Typed(pa.nulls(len(values), kind), {}), not_null(values), reason)


def _flat(values: pa.Array, kind: pa.DataType) -> Typed:
    given = values.type
    if given == kind or _casts_exactly(given, kind):
        with suppress(pa.ArrowInvalid):
            if pa.types.is_decimal(given):
                values.validate(full=True)  # Arrow lets a decimal hold more digits than its type allows.
            return Typed(values if given == kind else conform(values, given, kind), {})
    if pa.types.is_nested(given) or pa.types.is_duration(given) or pa.types.is_interval(given):
        return _refuse_all(values, kind)
    if _is_bytes(kind) or _is_bytes(given):
        return _bytes(plain(values), kind)
    if pa.types.is_floating(given) and (pa.types.is_integer(kind) or pa.types.is_decimal(kind) or is_text(kind)):
        return _from_float(values, kind)
    text = spelled(values)
    if not pa.types.is_temporal(given):
        return _from_text(text, kind)
    endless = np.asarray(pc.starts_with(text, "<").fill_null(False))  # Arrow's words for a date that it cannot spell.
    return refusing(_from_text(only(text, ~endless), kind), endless, "it is infinite, or outside the calendar")


def _from_float(values: pa.Array, kind: pa.DataType) -> Typed:
    """A float stands for its shortest digits, unless other values of the column would have become the same float."""
    numbers = values.to_numpy(zero_copy_only=False)
    limits, size = np.finfo(numbers.dtype), np.where(np.isfinite(numbers), np.abs(numbers), 0)
    vague = size >= 2.0 ** (limits.nmant + 1)
    text = spelled(only(values, ~vague & ~(np.isnan(numbers) & is_text(kind))))
    has_exponent = np.asarray(pc.match_substring(text, "e").fill_null(False))
    text = respelled(text, has_exponent, lambda cell: f"{Decimal(cell):f}")
    if pa.types.is_decimal(kind):
        digits = pc.utf8_length(pc.utf8_trim(pc.replace_substring(text, ".", ""), "-0")).fill_null(0).to_numpy()
        vague |= (digits > limits.precision) & (np.spacing(np.where(vague, 0, size)) > 10.0**-kind.scale)
    reason = "a float this large or this long may already have lost digits"
    return refusing(_from_text(only(text, ~vague), kind), vague, reason)


def _casts_exactly(given: pa.DataType, kind: pa.DataType) -> bool:
    """Arrow's checked cast either keeps every value of these types or fails."""
    if pa.types.is_timestamp(given) and pa.types.is_timestamp(kind):
        return (given.tz is None) == (kind.tz is None)
    if pa.types.is_floating(given) and pa.types.is_floating(kind):
        return bool(given.bit_width <= kind.bit_width)
    families = (pa.types.is_integer, pa.types.is_time, is_text, _is_bytes)
    return any(is_kind(given) and is_kind(kind) for is_kind in families)


def _bytes(values: pa.Array, kind: pa.DataType) -> Typed:
    """Bytes give text as UTF-8. Text gives bytes only where it says how it spells them."""
    width = 16 if kind == pa.uuid() else kind.byte_width if pa.types.is_fixed_size_binary(kind) else None

    def convert(value: bytes | str) -> object:
        content = spelling.binary(value) if isinstance(value, str) else value
        if width not in (None, len(content)):
            raise ValueError(f"it has {len(content)} bytes, expected {width}")
        return content.decode() if is_text(kind) else content

    if (is_text(values.type) or _is_bytes(values.type)) and (is_text(kind) or _is_bytes(kind) or width):
        return one_by_one(values, kind, convert)
    return _refuse_all(values, kind)


def _from_text(text: pa.Array, kind: pa.DataType) -> Typed:
    if is_text(kind):
        return Typed(text, {})
    quick, usual = pa.nulls(len(text), kind), np.zeros(len(text), bool)
    if pattern := spelling.plain_pattern(kind):
        with suppress(pa.ArrowInvalid):  # Such as the 30th of February.
            fitting = matches(text, f"^(?:{pattern})$")
            quick, usual = only(text, fitting).cast(kind), fitting
    if not len(rest := np.flatnonzero(not_null(text) & ~usual)):
        return Typed(quick, {})
    read = spelling.reader(kind)
    slow = one_by_one(text.take(rest), kind, lambda value: read(value.strip()))
    reasons = {int(rest[index]): reason for index, reason in slow.reasons.items()}
    return Typed(merged(quick, rest, slow.values, np.ones(len(rest), bool)), reasons)


def _parsed(text: pa.Array, shape: Any, reasons: dict[int, str]) -> list[Any]:
    """Take JSON text apart, one level deep."""
    decode, cells = msgspec.json.Decoder(shape | None).decode, []
    for index, cell in enumerate(text.to_pylist()):
        try:
            cells.append(None if cell is None else decode(cell))
        except (msgspec.DecodeError, RecursionError):
            cells.append(None)
            reasons[index] = f"it is not a JSON {'array' if shape.__origin__ is list else 'object'}"
    return cells


def _texts(raws: Iterable[msgspec.Raw | None]) -> pa.Array:
    return pa.array(map(json_text, raws), pa.large_string())


def _field(values: pa.Array, field: pa.Field, present: Any = True) -> Typed:
    result = typed(values, field.type)
    lacking = [] if field.nullable else np.flatnonzero(present & ~not_null(values)).tolist()
    reasons = result.reasons | dict.fromkeys(lacking, "it is required")
    return Typed(result.values, {index: f"{field.name}: {reason}" for index, reason in reasons.items()})


def _struct(values: pa.Array, kind: pa.DataType) -> Typed:
    reasons: dict[int, str] = {}
    if is_text(values.type):
        cells = _parsed(values, dict[str, msgspec.Raw], reasons)
        names = dict.fromkeys(name for cell in cells for name in cell or ())
        given = {name: _texts((cell or {}).get(name) for cell in cells) for name in names}
        present = np.array([cell is not None for cell in cells])
    elif pa.types.is_struct(values.type):
        given, present = dict(zip(values.type.names, values.flatten(), strict=True)), not_null(values)
    else:
        return _refuse_all(values, kind)
    fields = []
    for field in kind:
        match = matching_name(field.name, [name for name in given if matching_name(name, kind.names) == field.name])
        fields.append(_field(pa.nulls(len(values)) if match is None else given.pop(match), field, present))
        reasons |= fields[-1].reasons
    for name, extra in given.items():
        reasons |= dict.fromkeys(np.flatnonzero(not_null(extra)).tolist(), f"the column has no field {name}")
    present[list(reasons)] = False
    built = pa.StructArray.from_arrays([f.values for f in fields], fields=list(kind), mask=pa.array(~present))
    return Typed(built, reasons)


def _as_floats(doubles: pa.Array) -> pa.Array:
    """The one rounding that is allowed, as embeddings are stored. A double too large for a float is still refused."""
    floats = doubles.cast(pa.float32(), safe=False)
    return floats if pc.is_inf(floats).equals(pc.is_inf(doubles)) else doubles


def _members(values: pa.Array, kind: pa.DataType) -> Typed:
    """A list or a map. A map may also come as a list of pairs, which is how polars holds it."""
    reasons: dict[int, str] = {}
    present, is_map = not_null(values), pa.types.is_map(kind)
    if is_text(values.type):
        cells = _parsed(values, dict[str, msgspec.Raw] if is_map else list[msgspec.Raw], reasons)
        present, offsets = np.array([c is not None for c in cells]), np.cumsum([0, *(len(c or ()) for c in cells)])
        members = [_texts(raw for cell in cells if cell for raw in (cell.values() if is_map else cell))]
        if is_map:
            members.insert(0, pa.array([key for cell in cells for key in cell or ()], pa.large_string()))
    elif is_list(values.type) or pa.types.is_map(values.type):
        starts, members = parts(values if present.all() else pick(values, np.arange(len(values)), present))
        offsets = starts.to_numpy()
        if is_map and len(members) == 1 and pa.types.is_struct(members[0].type):
            members = members[0].flatten()
        elif is_map and len(members) == 1 and pa.types.is_null(members[0].type):  # Empty lists tell no type.
            members *= 2
    else:
        members = []
    if len(members) != len(children(kind)):
        return _refuse_all(values, kind)
    if not is_map and pa.types.is_float64(members[0].type) and pa.types.is_float32(kind.value_type):
        members = [_as_floats(members[0])]
    inner = list(map(_field, members, children(kind)))
    if not is_map and present.all() and not inner[0].reasons:
        return Typed(assemble(kind, pa.array(offsets), [inner[0].values], None), reasons)
    owners = np.repeat(np.arange(len(values)), np.diff(offsets))
    reasons |= {int(owners[index]): reason for result in inner for index, reason in result.reasons.items()}
    if is_map:
        pairs = pa.table({"owner": owners, "key": spelled(inner[0].values)}).group_by(["owner", "key"])
        repeated = pairs.aggregate([([], "count_all")]).filter(pc.field("count_all") > 1)
        reasons = dict.fromkeys(repeated["owner"].to_pylist(), "a key of the map is repeated") | reasons
    present[list(reasons)] = False
    kept = [result.values.filter(pa.array(present[owners], pa.bool_())) for result in inner]
    offsets = np.cumsum(np.append(0, np.diff(offsets) * present))
    return Typed(assemble(kind, pa.array(offsets), kept, pa.array(~present)), reasons)
