"""What files of format version 1 took for granted: they were all of the comments table, filled from its archive."""

from fill_assets.engine.spec import Conditions, Scope

KEY, VERSION = ("comment_id",), ("modify_date",)
_SCOPE_COLUMNS = {"docket": "docket_id", "agency": "agency_code"}


def where(scope: str) -> Conditions:
    return tuple((_SCOPE_COLUMNS.get(name, name), value) for name, value in Scope.from_key(scope).conditions)


def flags(scope: str, reads: str, profile: str) -> Conditions:
    return (*[("reads", reads)] * (reads != "parts"), ("profile", profile), *Scope.from_key(scope).conditions)
