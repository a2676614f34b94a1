"""Turns the fields of an earlier release's records into today's, as they are loaded.

Whatever is in format 1 is of the comments table, filled from its archive.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fill_assets.state.spec import Scope

if TYPE_CHECKING:
    from fill_assets.iceberg.table_state import TableState

Fields = dict[str, Any]
FIRST_KEY = ("comment_id",)
_SCOPE_COLUMNS = {"docket": "docket_id", "agency": "agency_code"}


def receipt(fields: Fields, number: int) -> Fields:
    if number > 1 or not all(isinstance(fields.get(name), str) for name in ("scope", "reads", "profile")):
        return fields
    conditions = Scope.from_key(fields["scope"]).conditions
    staged = [] if fields["reads"] == "parts" else [("reads", fields["reads"])]
    return fields | {
        "key": FIRST_KEY,
        "version": ("modify_date",),
        "where": [(_SCOPE_COLUMNS.get(name, name), value) for name, value in conditions],
        "flags": [*staged, ("profile", fields["profile"]), *conditions],
    }


def line(fields: Fields, number: int) -> Fields:
    """Up to format 3, every superseded row counted as done."""
    return fields | {"left": {}}


def build(fields: Fields, number: int) -> Fields:
    """Formats 1 and 2 call an original `source`. Format 1 does not name its digests' definition, the first."""
    return {"version": 1} | fields | {"edits": [edit | {"original": edit["source"]} for edit in fields["edits"]]}


def files(
    listed: list[Fields], count_changes: Callable[[], dict[str, int]], state: "TableState | None", snapshot: int
) -> list[Fields]:
    """The rows of files.parquet.

    Formats 1 and 2 do not tell which keys are shared. Format 1 lists neither the changes nor the sequence numbers,
    which its snapshot has while `state` keeps it.
    """
    if listed and "changes" not in listed[0]:
        by_path, read = {row["path"]: row for row in listed}, state.at(snapshot) if state else None
        listed = [
            by_path[path] | {"changes": changes, "sequence": read.sequence_numbers[path] if read else None}
            for path, changes in count_changes().items()
        ]
    return [{"sharing": None} | row for row in listed]
