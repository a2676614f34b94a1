"""Turns the fields of an earlier release's records into today's, as they are loaded.

Whatever is in format 1 is of the comments table, filled from its archive.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fill_assets.request import SCOPE_COLUMNS, FromArchive, FromFile, FromTable, Mode, Request, only_of
from fill_assets.scope import Scope

if TYPE_CHECKING:
    from fill_assets.iceberg.table_state import TableState

Fields = dict[str, Any]
FIRST_KEY = ("comment_id",)


def receipt(fields: Fields, number: int) -> Fields:
    """Up to format 3, a receipt had flags in place of the request, and called the request's digest `request`."""
    if not all(isinstance(fields.get(name), str) for name in ("scope", "reads", "profile")):
        return fields
    if number == 1:
        fields = _receipt_of_the_comments(fields)
    request = _request(fields.get("flags", []))
    # Up to format 2, nobody found out whether a fill is idempotent.
    may_add_up = bool(fields.get("overwrite") and request.get("set"))
    return fields | {
        "request": request,
        "request_digest": fields.get("request"),
        "repeatable": not may_add_up if fields.get("repeatable") is None else fields["repeatable"],
        "default_mode": Mode.MERGE_ON_READ if fields.get("needs_lock", True) else None,
    }


def _receipt_of_the_comments(fields: Fields) -> Fields:
    conditions = Scope.from_key(fields["scope"]).conditions
    staged = [] if fields["reads"] == "parts" else [("reads", fields["reads"])]
    return fields | {
        "key": FIRST_KEY,
        "version": ("modify_date",),
        "where": [(SCOPE_COLUMNS.get(name, name), value) for name, value in conditions],
        "flags": [*staged, ("profile", fields["profile"]), *conditions],
    }


def _request(flags: list[tuple[str, str]]) -> Fields:
    options: Fields = {}
    for flag, value in flags:
        name = flag.replace("-", "_")
        is_list = name in ("set", "call", "null", "key", "version", "columns", "overwrite", "where")
        options[name] = [*options.get(name, ()), value] if is_list else value
    source = None
    if "from" in options:
        source = {"kind": "file", **only_of(FromFile, options)}
    elif "from_table" in options:
        source = {"kind": "table", **only_of(FromTable, options)}
    elif not options.keys() & {"set", "call"}:
        source = {"kind": "archive", **only_of(FromArchive, options)}
    return {name: value for name, value in options.items() if name in Request.model_fields} | {"source": source}


def line(fields: Fields, number: int) -> Fields:
    """Up to format 3, every superseded row counted as done. Up to format 2, no commit found duplicate keys."""
    if number > 3:
        return fields
    upgraded: Fields = fields | {"left": {}}
    return upgraded if number > 2 else upgraded | {"sharing": {}}


def build(fields: Fields, number: int) -> Fields:
    """Formats 1 and 2 call an original `source`. Format 1 names no key, and digests whole rows as text."""
    if number > 2:
        return fields
    upgraded = fields | {"edits": [edit | {"original": edit["source"]} for edit in fields["edits"]]}
    if number > 1:
        return upgraded
    return upgraded | {"spec": {"key": FIRST_KEY, "version": (), "columns": ()}, "version": 1, "undo_by_rows": True}


def files(
    listed: list[Fields], count_changes: Callable[[], dict[str, int]], state: "TableState | None", snapshot: int
) -> list[Fields]:
    """The rows of files.parquet.

    Format 1 lists neither the changes nor the sequence numbers, which its snapshot has while `state` keeps it.
    """
    if not listed or "changes" in listed[0]:
        return listed
    by_path = {row["path"]: row for row in listed}
    then = state.at(snapshot) if state else None
    return [
        by_path[path] | {"changes": changes, "sequence": then.sequence_numbers[path] if then else None}
        for path, changes in count_changes().items()
    ]
