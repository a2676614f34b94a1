"""One row of comment_attributes, from a copy's attributes."""

import functools
import re
from collections.abc import Callable
from typing import Any

import msgspec
import pyarrow as pa

from fill_assets.comments.record.columns import ATTRIBUTE_TYPES, ID
from fill_assets.comments.record.copy import Unreadable
from fill_assets.comments.record.values import compact_json, fitting, to_instant

_COLUMNS = """address1 address2 city country display_properties_json doc_abstract fax file_formats_json gov_agency
    gov_agency_type legacy_id object_id page_count postmark_date reason_withdrawn restrict_reason restrict_reason_type
    state_province_region submitter_rep tracking_nbr withdrawn zip""".split()  # noqa: SIM905
"""Email and phone are left out on purpose."""


_TYPES = {"page_count": pa.int32(), "postmark_date": pa.timestamp("us", "UTC"), "withdrawn": pa.bool_()}
SCHEMA = pa.schema([(ID, pa.string()), *((column, _TYPES.get(column, pa.string())) for column in _COLUMNS)])


def _attribute(column: str) -> str:
    return re.sub(r"_(.)", lambda letter: letter[1].upper(), column.removesuffix("_json"))


@functools.lru_cache(1024)
def _json_array(stated: bytes) -> str:
    """Few distinct arrays occur, each of them millions of times."""
    return compact_json(msgspec.json.decode(stated, type=list))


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
