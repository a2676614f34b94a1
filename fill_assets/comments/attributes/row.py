"""Turns the copies of a part into rows of comment_attributes. It runs in a worker process."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from fill_assets.comments.read.chunks import read_part
from fill_assets.comments.record.columns import ATTRIBUTE_TYPES, DATE, ID, compact_json, fitting, to_instant
from fill_assets.comments.record.copy import OTHER_ATTRIBUTES, Unreadable, to_table

_COLUMNS = """address1 address2 city country display_properties_json doc_abstract fax file_formats_json gov_agency
    gov_agency_type legacy_id object_id page_count postmark_date reason_withdrawn restrict_reason restrict_reason_type
    state_province_region submitter_rep tracking_nbr withdrawn zip""".split()  # noqa: SIM905
"""Email and phone are left out on purpose."""


_TYPES = {"page_count": pa.int32(), "postmark_date": pa.timestamp("us", "UTC"), "withdrawn": pa.bool_()}
SCHEMA = pa.schema([(ID, pa.string()), *((column, _TYPES.get(column, pa.string())) for column in _COLUMNS)])


def _attribute(column: str) -> str:
    return re.sub(r"_(.)", lambda letter: letter[1].upper(), column.removesuffix("_json"))


@functools.lru_cache(1024)
def _json_array(given: bytes) -> str:
    """Few distinct arrays occur, each of them millions of times."""
    return compact_json(msgspec.json.decode(given, type=list))


_CONVERTERS: dict[str, Callable[[Any], object]] = {
    "page_count": fitting,
    "postmark_date": to_instant,
    **{column: lambda raw: _json_array(bytes(raw)) for column in _COLUMNS if column.endswith("_json")},
}
_CONVERTED = [(SCHEMA.get_field_index(column), _attribute(column), convert) for column, convert in _CONVERTERS.items()]
_FIELDS: list[tuple[str, Any, None]] = [
    (name, msgspec.Raw if ATTRIBUTE_TYPES[name] is list else ATTRIBUTE_TYPES[name], None)
    for name in map(_attribute, _COLUMNS)
]
_decode = msgspec.json.Decoder(msgspec.defstruct("Attributes", _FIELDS, gc=False)).decode


def to_row(comment_id: str, attributes_json: str) -> tuple[object, ...]:
    try:
        row = [comment_id, *msgspec.structs.astuple(_decode(attributes_json))]
    except msgspec.ValidationError as error:
        raise Unreadable(f"wrong type: {error}") from None
    for index, name, convert in _CONVERTED:
        try:
            if row[index] is not None:
                row[index] = convert(row[index])
        except ValueError as error:
            raise Unreadable(f"wrong type: {name}: {error}") from None
    return tuple(row)


@dataclass(frozen=True)
class Refusal:
    key: str
    id: str
    reason: str


def convert_part(task: tuple[Path, npt.NDArray[np.int64]]) -> tuple[pa.Table, list[Refusal]]:
    """Convert the part's copies, less those at the given indices."""
    path, skipped = task
    names = ["key", ID, OTHER_ATTRIBUTES]
    part = read_part(path, [*names, DATE, "etag"])  # DuckDB chose among copies by these two, and checks no checksum.
    part = part.filter(~np.isin(np.arange(part.num_rows), skipped))
    rows, refusals = [], []
    for key, comment_id, attributes in zip(*(part[name].to_pylist() for name in names), strict=True):
        try:
            rows.append(to_row(comment_id, attributes))
        except Unreadable as reason:
            refusals.append(Refusal(key, comment_id, str(reason)))
    return to_table(rows, SCHEMA), refusals
