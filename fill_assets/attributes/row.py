"""One row of comment_attributes, from a copy's attributes."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
import pyarrow as pa

from fill_assets.record.columns import ID, OTHER_ATTRIBUTES
from fill_assets.record.copy import Unreadable, wrong_type
from fill_assets.record.values import compact_json, fitting, to_instant

_COLUMNS = """address1 address2 city country display_properties_json doc_abstract fax file_formats_json gov_agency
    gov_agency_type legacy_id object_id page_count postmark_date reason_withdrawn restrict_reason restrict_reason_type
    state_province_region submitter_rep tracking_nbr withdrawn zip""".split()  # noqa: SIM905
"""Email and phone are left out on purpose."""


_TYPES = {"page_count": pa.int32(), "postmark_date": pa.timestamp("us", "UTC"), "withdrawn": pa.bool_()}
_CONVERTERS: dict[str, Callable[[Any], object]] = {
    "page_count": fitting,
    "postmark_date": to_instant,
    **{column: compact_json for column in _COLUMNS if column.endswith("_json")},
}
SCHEMA = pa.schema([(ID, pa.string()), *((column, _TYPES.get(column, pa.string())) for column in _COLUMNS)])


def _attribute(column: str) -> str:
    return re.sub(r"_(.)", lambda letter: letter[1].upper(), column.removesuffix("_json"))


_SOURCES = {
    _attribute(column): (index, OTHER_ATTRIBUTES[_attribute(column)], _CONVERTERS.get(column))
    for index, column in enumerate(_COLUMNS, 1)
}


def to_row(comment_id: str, attributes_json: str) -> list[object]:
    row: list[object] = [comment_id, *[None] * len(_COLUMNS)]
    for name, value in msgspec.json.decode(attributes_json).items():
        if name in _SOURCES:
            index, kind, convert = _SOURCES[name]
            if type(value) is not kind:
                raise wrong_type(name, value, kind)
            try:
                row[index] = convert(value) if convert else value
            except ValueError as error:
                raise Unreadable(f"wrong type: {name}: {error}") from None
    return row
