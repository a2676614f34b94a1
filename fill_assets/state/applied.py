"""The table's own record of the fills in it that are not idempotent, so that none is applied twice.

Each commit that changes the record has it in its summary, and sets it as a table property too. The summaries follow a
rollback, and the property outlasts their expiry.
"""

from collections.abc import Collection, Iterable, Iterator

import msgspec
from pyiceberg.schema import _index_parents as index_parents
from pyiceberg.table.snapshots import Snapshot

from fill_assets.errors import Refused
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.outcome import COLUMNS_PROPERTY, FILL_PROPERTY, PREPARE_PROPERTY, summary_property

PROPERTY = "fill-comment-fields.applied"
_REPEATABLE = "fill-comment-fields.repeatable"
_MOST_OF_A_COLUMN = 20
"""Only the latest are kept, so that a fill which is repeated every night does not grow the table's metadata."""


class Applied(msgspec.Struct, frozen=True):
    """A prepare whose values are in the table."""

    prepare_id: str
    fill: str
    request: str
    """The digests of its request and of its source."""
    columns: list[int]
    """Field ids. If there are none, it may have changed any column."""
    batches: int
    finished: bool
    sequence: int
    """Of its first commit."""
    formulas: list[str] = []
    """A digest of each expression and function."""


def read(state: TableState) -> list[Applied]:
    """The record as of this snapshot, oldest first."""
    of_release_0_3: dict[str, Applied] = {}
    for snapshot in _with_a_record(state):
        if (text := summary_property(snapshot, PROPERTY)) is not None:
            recorded = _decoded(state, text)
            break
        if entry := _as_release_0_3_noted_it(snapshot):
            of_release_0_3.setdefault(entry.prepare_id, entry)
    else:
        recorded = _from_the_property(state)
    latest = {entry.prepare_id: entry for entry in (*recorded, *reversed(of_release_0_3.values()))}
    return [entry for entry in latest.values() if entry.batches]


def _with_a_record(state: TableState) -> Iterator[Snapshot]:
    """This snapshot, and those of its ancestors that have a record. Every commit asks, so the index finds them."""
    found = (*state.with_property(PROPERTY), *state.with_property(_REPEATABLE, "false"))
    ids = {state.snapshot_id, *(snapshot.snapshot_id for snapshot in found)}
    return (snapshot for snapshot in state.history() if snapshot.snapshot_id in ids)


def _from_the_property(state: TableState) -> list[Applied]:
    """No kept ancestor has the record, so a commit that is no older than all of them has been rolled back."""
    oldest = min((snapshot.sequence_number or 0 for snapshot in state.history()), default=0)
    recorded = _decoded(state, state.table.properties.get(PROPERTY, "[]"))
    return [entry for entry in recorded if entry.sequence < oldest]


def _decoded(state: TableState, text: str) -> list[Applied]:
    try:
        return msgspec.json.decode(text, type=list[Applied])
    except msgspec.DecodeError as error:
        raise Refused(f"The property {PROPERTY} of {state.name} is damaged ({error}). Restore or remove it.") from None


def _as_release_0_3_noted_it(snapshot: Snapshot) -> Applied | None:
    if summary_property(snapshot, _REPEATABLE) != "false":
        return None
    field_ids = (summary_property(snapshot, COLUMNS_PROPERTY) or "").split(",")
    return Applied(
        prepare_id=str(summary_property(snapshot, PREPARE_PROPERTY)),
        fill=str(summary_property(snapshot, FILL_PROPERTY)),
        request=str(summary_property(snapshot, "fill-comment-fields.request")),
        columns=[int(field_id) for field_id in field_ids if field_id],
        batches=int(summary_property(snapshot, "fill-comment-fields.batches") or 1),
        finished=summary_property(snapshot, "fill-comment-fields.rows-left") == "0",
        sequence=snapshot.sequence_number or 0,
    )


def after_commit(state: TableState, entry: Applied) -> dict[str, str]:
    """The summary property of a commit of one more batch. `entry` is what the committer's own journal would record."""
    entries = {known.prepare_id: known for known in read(state)}
    if known := entries.get(entry.prepare_id):
        entry = msgspec.structs.replace(entry, batches=known.batches + 1, sequence=known.sequence)
    entries[entry.prepare_id] = entry
    of_same_columns = [known for known in entries.values() if known.columns == entry.columns]
    return _encoded(known for known in entries.values() if known not in of_same_columns[:-_MOST_OF_A_COLUMN])


def after_undo(state: TableState, prepare_id: str, skips_rows: bool) -> dict[str, str]:
    """The summary property of the undo of one batch. A row that it skips may keep its value, so the batch stays."""
    entries = {known.prepare_id: known for known in read(state)}
    if (known := entries.get(prepare_id)) is None:
        return {}
    batches = known.batches if skips_rows else known.batches - 1
    entries[prepare_id] = msgspec.structs.replace(known, batches=batches, finished=False)
    return _encoded(entry for entry in entries.values() if entry.batches)


def _encoded(entries: Iterable[Applied]) -> dict[str, str]:
    return {PROPERTY: msgspec.json.encode(list(entries)).decode()}


def table_properties(snapshot: Snapshot) -> dict[str, str | None]:
    """Those that the commit of this snapshot sets. None removes one."""
    text = summary_property(snapshot, PROPERTY)
    return {} if text is None else {PROPERTY: None if text == "[]" else text}


def overlap(state: TableState, one: Collection[int], other: Collection[int]) -> bool:
    """Whether two sets of field ids have a cell in common, as a struct has with each of its fields."""
    parents = index_parents(state.schema)

    def within(inner: int | None, outer: Collection[int]) -> bool:
        return inner is not None and (inner in outer or within(parents.get(inner), outer))

    return not (one and other) or any(within(a, other) for a in one) or any(within(b, one) for b in other)
