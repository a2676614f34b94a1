"""The record shapes of `attachments_json`. A released shape never changes; a new one is a member of Shape."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from fill_assets.errors import UsageError
from fill_assets.request import Shape

Entries = list[dict[str, Any]]


class _Rendition(msgspec.Struct, rename="camel"):
    file_url: str | None = None
    format: str | None = None
    size: int | None = None


class _Attributes(msgspec.Struct, rename="camel"):
    title: str | None = ""
    file_formats: list[_Rendition] | None = None
    restrict_reason_type: str | None = None
    restrict_reason: str | None = None


class _Attachment(msgspec.Struct):
    attributes: _Attributes | None = None


class _Identified(msgspec.Struct):
    id: str | None = None


def etl_spelling(value: object) -> str:
    """JSON as the ETL writes it. Values are compared byte for byte, so the spelling matters."""
    return json.dumps(value)


def downloadable(entries: Entries) -> Entries:
    """Only the renditions that have a url, only the entries left with one, and no restriction fields."""
    reduced = (
        {"title": entry["title"], "formats": [rendition for rendition in entry["formats"] or () if rendition["url"]]}
        for entry in entries
    )
    return [entry for entry in reduced if entry["formats"]]


def _s3(given: Entries) -> Entries:
    entries = []
    for attachment in msgspec.convert(given, list[_Attachment]):
        source = attachment.attributes or _Attributes()
        entry: dict[str, Any] = {"title": source.title, "formats": None}
        if source.file_formats is not None:
            entry["formats"] = [
                {"url": rendition.file_url or None, "format": rendition.format, "size": rendition.size}
                for rendition in source.file_formats
            ]
        if source.restrict_reason_type is not None:
            entry["restrictReasonType"] = source.restrict_reason_type
        if source.restrict_reason is not None:
            entry["restrictReason"] = source.restrict_reason
        entries.append(entry)
    return entries


def _s4(given: Entries) -> Entries:
    ids = msgspec.convert(given, list[_Identified])
    return [entry | {"attachment_id": item.id} for entry, item in zip(_s3(given), ids, strict=True)]


def _without_ids(entries: Entries) -> Entries:
    return [{name: value for name, value in entry.items() if name != "attachment_id"} for entry in entries]


def _by_shape(*functions: Callable[[Entries], Entries]) -> dict[str, Callable[[Entries], Entries]]:
    """One function for each member of Shape, oldest first. A member without one stops the import."""
    return {shape.value: function for shape, function in zip(Shape, functions, strict=True)}


SHAPES = _by_shape(lambda given: downloadable(_s3(given)), _s3, _s4)
"""Each turns the attachments as the source states them into the entries of the column."""
_REDUCTIONS = _by_shape(downloadable, _without_ids, list)
"""Each turns the entries of any later shape into its own, oldest first."""
CURRENT_SHAPE = "s3"


def require_known(shape: str) -> str:
    if shape not in SHAPES:
        raise UsageError(f"There is no record shape {shape!r}. Use one of {', '.join(SHAPES)}.")
    return shape


def attachments_json(given: Entries, shape: str) -> str | None:
    return _as_cell(SHAPES[shape](given))


def _as_cell(entries: Entries) -> str | None:
    return etl_spelling(entries) if entries else None


def may_replace(read: str, existing: str) -> bool:
    """A read list may replace an existing one only if, reduced to an earlier shape, it equals it."""
    return shape_of(read) is not None and any(_reduced(read, shape) == existing for shape in _REDUCTIONS)


def shape_of(cell: str) -> str | None:
    """The earliest shape that a cell fits, if it is in the ETL's spelling."""
    return next((shape for shape in _REDUCTIONS if _reduced(cell, shape) == cell), None)


def _reduced(cell: str, shape: str) -> str | None:
    try:
        return _as_cell(_REDUCTIONS[shape](json.loads(cell)))
    except (ValueError, TypeError, KeyError, AttributeError):
        return None
