"""Turns one archive object into one row of a part: a copy."""

import codecs
import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa

from fill_assets.comments.record import columns as c
from fill_assets.comments.record.columns import fitting
from fill_assets.comments.record.shapes import Entries, attachments_json, etl_spelling

OTHER_ATTRIBUTES = "attributes_json"
GIVEN_ATTACHMENTS = "attachments_stated_json"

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
        (GIVEN_ATTACHMENTS, pa.string()),
    ]
)

_TYPED: list[tuple[str, Any]] = [(name, c.ATTRIBUTE_TYPES[name]) for name in c.MAPPED.values()] + [("comment", str)]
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


def _wrong_type(attribute: str, value: object, expected: type) -> Unreadable:
    return Unreadable(
        f"wrong type: {attribute} is {_JSON_TYPES.get(type(value), 'an object')}, expected {_JSON_TYPES[expected]}"
    )


def to_copy(key: str, etag: str, body: bytes, shape: str) -> tuple[Any, ...]:
    """The values of PART_SCHEMA, in its order."""
    response = _parse(body)
    attributes = response.data.attributes
    references = {name: attributes[name] for name in c.REFERENCE_ATTRIBUTES.values() if name in attributes}
    values: list[Any] = []
    for name, kind in _TYPED:
        value = attributes.pop(name, None)
        if value is not None and type(value) is not kind:
            raise _wrong_type(name, value, kind)
        values.append(value)
    comment = values.pop()
    if values[_DOCKET] is not None:
        values[_DOCKET] = values[_DOCKET].strip('"')
    try:
        fitting(values[_DUPLICATES] or 0)
    except ValueError as error:
        raise Unreadable(f"wrong type: duplicateComments: {error}") from None
    given = [item for item in response.included or () if item.get("type") == "attachments"]
    return (
        key,
        etag,
        len(body),
        response.data.id,
        *values,
        etl_spelling(references),
        shaped(given, shape) if given else None,
        None if comment is None else hashlib.sha256(comment.encode()).hexdigest(),
        None if comment is None else len(comment),
        _encode_sorted({name: value for name, value in attributes.items() if value is not None}),
        msgspec.json.encode(given) if given else None,
    )


def shaped(given: Entries, shape: str) -> str | None:
    try:
        return attachments_json(given, shape)
    except msgspec.ValidationError as error:
        raise Unreadable(f"wrong type: in the attachments, {error}") from None


def to_table(rows: Sequence[Sequence[Any]], schema: pa.Schema = PART_SCHEMA) -> pa.Table:
    if not rows:
        return schema.empty_table()
    columns = zip(schema, zip(*rows, strict=True), strict=True)
    return pa.table([pa.array(values, field.type) for field, values in columns], schema)


def _parse(body: bytes) -> _Response:
    if not body:
        raise Unreadable("empty: the object has no bytes")
    try:
        return _decode(body.removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError as error:
        raise Unreadable(f"not a comment: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(f"not JSON: {error}") from None
