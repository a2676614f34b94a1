"""Turns one archive object into one row of a part: a copy."""

import codecs
import hashlib
from typing import Any

import msgspec
import pyarrow as pa

from fill_assets.record import columns as c
from fill_assets.record.shapes import Entries, attachments_json, etl_spelling

OTHER_ATTRIBUTES = "attributes_json"
STATED_ATTACHMENTS = "attachments_stated_json"

PART_SCHEMA = pa.schema(
    [
        ("key", pa.string()),
        ("etag", pa.string()),
        ("size", pa.int64()),
        (c.ID, pa.string()),
        *((column, pa.int32() if column == c.DUPLICATES else pa.string()) for column in c.MAPPED),
        (c.REFERENCES, pa.string()),
        (c.ATTACHMENTS, pa.string()),
        ("comment_sha256", pa.string()),
        ("comment_length", pa.int64()),
        (OTHER_ATTRIBUTES, pa.string()),
        (STATED_ATTACHMENTS, pa.string()),
    ]
)

_TYPED = [(name, c.ATTRIBUTE_TYPES[name]) for name in c.MAPPED.values()] + [("comment", str)]
_DOCKET, _DUPLICATES = (list(c.MAPPED).index(column) for column in (c.DOCKET, c.DUPLICATES))
_JSON_TYPES = {str: "a string", int: "an integer", float: "a number", bool: "a boolean", list: "an array"}


class Unreadable(Exception):
    """The object is no comment that can be trusted. The message is `kind: detail`, and quotes no value."""


class _Data(msgspec.Struct):
    id: str
    attributes: dict[str, Any]


class _Response(msgspec.Struct):
    data: _Data
    included: Entries | None = None


_decode = msgspec.json.Decoder(_Response).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def json_type(kind: type) -> str:
    return _JSON_TYPES.get(kind, "an object")


def to_copy(key: str, etag: str, body: bytes, shape: str) -> tuple[Any, ...]:
    """The values of PART_SCHEMA, in its order."""
    response = _parse(body)
    attributes = response.data.attributes
    references = {name: attributes[name] for name in c.REFERENCE_ATTRIBUTES.values() if name in attributes}
    values = []
    for name, kind in _TYPED:
        value = attributes.pop(name, None)
        if value is not None and type(value) is not kind:
            raise Unreadable(f"wrong type: {name} is {json_type(type(value))}, expected {json_type(kind)}")
        values.append(value)
    comment = values.pop()
    if values[_DOCKET] is not None:
        values[_DOCKET] = values[_DOCKET].strip('"')
    if not -(2**31) <= (values[_DUPLICATES] or 0) < 2**31:
        raise Unreadable("wrong type: duplicateComments does not fit a 32-bit integer")
    stated = [item for item in response.included or () if item.get("type") == "attachments"]
    return (
        key,
        etag,
        len(body),
        response.data.id,
        *values,
        etl_spelling(references),
        shaped(stated, shape) if stated else None,
        None if comment is None else hashlib.sha256(comment.encode()).hexdigest(),
        None if comment is None else len(comment),
        _encode_sorted({name: value for name, value in attributes.items() if value is not None}),
        msgspec.json.encode(stated) if stated else None,
    )


def shaped(stated: Entries, shape: str) -> str | None:
    try:
        return attachments_json(stated, shape)
    except msgspec.ValidationError as error:
        raise Unreadable(f"wrong type: in the attachments, {error}") from None


def to_part(copies: list[tuple[Any, ...]]) -> pa.Table:
    if not copies:
        return PART_SCHEMA.empty_table()
    columns = zip(PART_SCHEMA, zip(*copies, strict=True), strict=True)
    return pa.table([pa.array(values, field.type) for field, values in columns], PART_SCHEMA)


def _parse(body: bytes) -> _Response:
    if not body:
        raise Unreadable("empty: the object has no bytes")
    try:
        return _decode(body.removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError as error:
        raise Unreadable(f"not a comment: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(f"not JSON: {error}") from None
