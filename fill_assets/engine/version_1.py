"""What files of format version 1 took for granted: they were all of the comments table, filled from its archive."""

from typing import Any

from fill_assets.engine.spec import Conditions, Scope

KEY, VERSION = ("comment_id",), ("modify_date",)
_SCOPE_COLUMNS = {"docket": "docket_id", "agency": "agency_code"}


def where(scope: str) -> Conditions:
    return tuple((_SCOPE_COLUMNS.get(name, name), value) for name, value in Scope.from_key(scope).conditions)


def flags(scope: str, reads: str, profile: str) -> Conditions:
    staged = [] if reads == "parts" else [("reads", reads)]
    return (*staged, ("profile", profile), *Scope.from_key(scope).conditions)


def upgraded_build(fields: dict[str, Any], number: int) -> dict[str, Any]:
    return fields | {"edits": [edit | {"original": edit["source"]} for edit in fields["edits"]]}
