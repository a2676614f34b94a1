"""The record shapes of `attachments_json`. A released shape never changes; a new one is one entry of SHAPES."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

from resources.errors import UsageError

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


def _s3(stated: Entries) -> Entries:
    entries = []
    for attachment in msgspec.convert(stated, list[_Attachment]):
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


SHAPES: dict[str, Callable[[Entries], Entries]] = {
    "s2": lambda stated: downloadable(_s3(stated)),
    "s3": _s3,
}
"""Each turns the attachments as the source states them into the entries of the column."""
CURRENT_SHAPE = "s3"


def require_known(shape: str) -> str:
    if shape not in SHAPES:
        raise UsageError(f"There is no record shape {shape!r}. Use one of {', '.join(SHAPES)}.")
    return shape


def attachments_json(stated: Entries, shape: str) -> str | None:
    return _as_cell(SHAPES[shape](stated))


def _as_cell(entries: Entries) -> str | None:
    return etl_spelling(entries) if entries else None


def only_adds_undownloadable(read: str, held: str) -> bool:
    """The one case in which a read list may replace a held one."""
    try:
        entries = json.loads(read)
        return etl_spelling(entries) == read and _as_cell(downloadable(entries)) == held
    except (ValueError, TypeError, KeyError):
        return False
