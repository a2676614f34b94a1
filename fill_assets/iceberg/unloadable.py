"""Names the part of a table's metadata that pyiceberg cannot load. Its own error names no column. No I/O."""

import json
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import requests
from pyiceberg.types import NestedField

Json = dict[str, Any]

_NEWEST_FORMAT = 3
_INNER = ("element", "key", "value")


def why_unloadable(error: Exception) -> str | None:
    """The cause of a failed load, if it lies in the table's metadata."""
    with suppress(ValueError, LookupError, TypeError):  # Text that is no table's metadata tells nothing.
        for metadata in _metadata_in(error):
            return next(_causes(metadata), None)
    return None


def _metadata_in(error: Exception) -> Iterator[Json]:
    """No catalog hands over the metadata that it has fetched, so that is taken from the call that failed on it."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in list(frame.f_locals.values()):
            text = value.text if isinstance(value, requests.Response) else value
            if isinstance(text, str) and '"format-version"' in text:
                document = json.loads(text)
                yield document.get("metadata", document)


def _causes(metadata: Json) -> Iterator[str]:
    if (version := metadata["format-version"]) > _NEWEST_FORMAT:
        yield f"it is Iceberg format v{version}"
    current = metadata["current-schema-id"]
    for schema in sorted(metadata["schemas"], key=lambda schema: schema["schema-id"] != current):
        since = "" if schema["schema-id"] == current else " in an earlier schema"
        for name, cause in _of_fields(schema, ""):
            yield f"its column {name} has {cause}{since}"
    for part, noun in (("partition-specs", "partition spec"), ("sort-orders", "sort order")):
        for field in (field for each in metadata.get(part, ()) for field in each["fields"]):
            if len(field.get("source-ids", ())) > 1:
                yield f"a {noun} of it has the transform {field['transform']} of several columns"


def _of_fields(struct: Json, prefix: str) -> Iterator[tuple[str, str]]:
    for field in struct["fields"]:
        name, kind = prefix + field["name"], field["type"]
        yield from _of_type(kind, name)
        if not _loads(field):
            yield name, f"a default of the type {kind if isinstance(kind, str) else kind['type']}"


def _of_type(kind: str | Json, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(kind, str):
        if not _loads({"id": 1, "name": name, "type": kind}):
            yield name, f"the type {kind}"
    elif kind["type"] == "struct":
        yield from _of_fields(kind, f"{name}.")
    else:
        for role in (role for role in _INNER if role in kind):
            yield from _of_type(kind[role], f"{name}.{role}")


def _loads(field: Json) -> bool:
    try:
        NestedField.model_validate(field)
    except Exception:  # Each part of a field has errors of its own.
        return False
    return True
