"""The one way to a commit, for fill and undo alike: journal it, send it, and learn from the table what became of it."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import msgspec
from pyiceberg.schema import index_by_id
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.types import IntegerType

from fill_assets.advice import Advice, Command
from fill_assets.engine.build.second_reader import require_carried
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.commit.proposal import Change, propose
from fill_assets.engine.reconcile import recovery
from fill_assets.engine.reconcile.confirm import holds_its_rows
from fill_assets.engine.verdict import NOTHING_COMMITTED, CheckFailed, Verdict
from fill_assets.errors import Refused, Unfinished
from fill_assets.executor import in_order, threads
from fill_assets.iceberg.answer import Answer, Kind
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.file_index import READERS
from fill_assets.iceberg.new_file import NewFile, other_than
from fill_assets.iceberg.ordered import FLOATS
from fill_assets.iceberg.store import UNREADABLE
from fill_assets.iceberg.table_state import TableState, why_hidden
from fill_assets.reporter import Reporter
from fill_assets.state import applied
from fill_assets.state.build import Build, Edit, KeptElsewhere, PreimageAbsent, load_build, require_preimages
from fill_assets.state.journal import Journal
from fill_assets.state.outcome import NotLanded, outcome, recalled
from fill_assets.state.states import Attempt, Line
from fill_assets.storage.formats import Damaged
from fill_assets.storage.retry import attempts


@dataclass(frozen=True)
class Committer:
    catalog: Catalog
    require_lock: Callable[[], None]
    reporter: Reporter

    def commit(self, journal: Journal, pending: Line, state: TableState, intact: Verdict) -> list[Verdict] | None:
        """Journal and send a new attempt. Return its checks if it landed, or None if another commit came first."""
        assert pending.attempt is not None
        self.require_lock()
        self.reporter.stop_if_asked()
        journal.append(pending)
        return self._send(journal, pending, state, pending.attempt, intact)

    def resend(self, journal: Journal, pending: Line, state: TableState, sound: bool = True) -> list[Verdict] | None:
        """Send an earlier run's attempt again: of the two requests, at most one can land.

        If it is no longer `sound`, or its files have changed, an empty snapshot is committed in its place. That is
        the one way to be sure that the first request will never land.
        """
        assert pending.attempt is not None
        if sound and files_intact(state, pending.attempt).passed:
            return self._send(journal, pending, state, pending.attempt)
        with Sink(state) as sink:
            empty = propose(sink, state, Change(), secrets.token_hex(8), {})
        return self._send(journal, pending, state, empty)

    def _send(
        self, journal: Journal, pending: Line, state: TableState, offered: Attempt, intact: Verdict | None = None
    ) -> list[Verdict] | None:
        """Send an attempt until the table shows its outcome. `intact` is given if it has never been sent."""
        assert pending.attempt is not None
        may_land = intact is None
        parent = state.table.snapshot_by_id(pending.attempt.snapshot["parent-snapshot-id"])
        answer = Answer(Kind.UNSURE)
        for retries_left in attempts(lambda: answer.wait):  # noqa: B023
            self.require_lock()
            snapshot = Snapshot.model_validate(offered.snapshot)
            answer = self.catalog.commit(state, snapshot, properties=applied.table_properties(snapshot))
            may_land |= answer.may_land
            if answer.kind is Kind.REJECTED and not may_land:
                recovery.abandon(journal, pending, answer.kind.value)
                raise _rejected(state, answer)
            state = self.catalog.load()
            if state.uuid != pending.table_uuid:
                raise Refused(
                    f"{state.name} was rebuilt during the commit.", Advice("Run {} again.", Command("prepare"))
                )
            accepted = answer.kind is Kind.ACCEPTED and offered is pending.attempt
            state = recalled(state, pending.attempt, parent, accepted)
            result = outcome(state, pending.attempt)
            if isinstance(result, Snapshot):
                watched = intact if accepted else None
                return recovery.record_landed(journal, pending, state, result, intact=watched)
            if result is NotLanded.LOST or (result is NotLanded.UNTOLD and not may_land):
                recovery.abandon(journal, pending, Kind.CONFLICT.value)
                return None
            if result is NotLanded.UNTOLD:
                raise recovery.cannot_tell(journal, pending)
            if answer.kind is Kind.REJECTED:
                raise _rejected(state, answer)
            if answer.kind is Kind.FAULT:
                break
            if retries_left:
                self.reporter.say(
                    f"Batch {pending.batch}: {answer.kind.value} ({answer.cause}). It will be sent again."
                )
        raise (Refused if answer.kind is Kind.FAULT else Unfinished)(
            f"Batch {pending.batch} is not committed{', and may yet land' if may_land else ''}: {answer.kind.value} "
            f"({answer.cause}). It stays pending and its files are kept; run the same command again."
        )


def _rejected(state: TableState, answer: Answer) -> Refused:
    return Refused(f"Cannot commit to {state.name} ({answer.cause}). {answer.remedy}.")


def files_intact(state: TableState, attempt: Attempt) -> Verdict:
    """Check that each file of the attempt is still the one that was verified: by its tag, or else by its size."""

    def fault(path: str) -> str | None:
        if not (tag := attempt.tags.get(path)):
            if (size := state.store.size(path)) is None:
                return f"that {path} is gone"
            return None if attempt.sizes[path] in (-1, size) else f"that {path} has another size"
        if (found := state.store.tag(path, like=tag)) is None:
            return f"that {path} is gone"
        return None if found == tag else f"that {path} has changed"

    with threads(READERS) as pool:
        faults = list(filter(None, in_order(fault, attempt.sizes, pool)))
    expected = f"the {len(attempt.sizes)} new files as they were when they were verified"
    return Verdict.compare("digest", expected, faults[0] if faults else expected, NOTHING_COMMITTED)


def delete_unreferenced(catalog: Catalog, paths: Iterable[str]) -> list[str]:
    """Delete those of our files that no snapshot references as of now, and return them.

    Where the catalog may hide snapshots, that is known of no file.
    """
    state = catalog.load()
    if why_hidden(state):
        return []
    doomed = other_than(paths, state.referenced())
    for path in doomed:
        state.store.delete(path)
    return doomed


def checked_build(
    state: TableState, journal: Journal, token: str | None, kept_elsewhere: KeptElsewhere | None
) -> Build:
    """Drop unsafe bounds. If a file has no tag to show that it is the one that was verified, verify all again."""
    build = load_build(journal, token)
    require_preimages(journal, build, kept_elsewhere)
    edits = [replace(edit, outputs=[_with_safe_bounds(state, file) for file in edit.outputs]) for edit in build.edits]
    if any(file.tag is None for file in build.new_files):
        edits = [_verified(state, build, edit) for edit in edits]
    return msgspec.structs.replace(build, edits=edits)


def is_whole(state: TableState, journal: Journal, token: str | None, kept_elsewhere: KeptElsewhere | None) -> bool:
    try:
        checked_build(state, journal, token, kept_elsewhere)
    except PreimageAbsent:
        raise
    except (Damaged, CheckFailed, *UNREADABLE):
        return False
    return True


def _with_safe_bounds(state: TableState, file: NewFile) -> NewFile:
    """A bound needs a NULL count, that of a float a NaN count too, and that of an int must be four bytes long."""
    kinds = {key: column.field_type for key, column in index_by_id(state.schema).items()}

    def safe(bounds: dict[int, bytes]) -> dict[int, bytes]:
        return {
            key: bound
            for key, bound in bounds.items()
            if key in file.null_value_counts
            if key in file.nan_value_counts or not isinstance(kinds.get(key), FLOATS)
            if len(bound) == 4 or not isinstance(kinds.get(key), IntegerType)
        }

    return replace(file, lower_bounds=safe(file.lower_bounds), upper_bounds=safe(file.upper_bounds))


def _verified(state: TableState, build: Build, edit: Edit) -> Edit:
    outputs = [replace(output, tag=state.store.tag(output.path)) for output in edit.outputs]
    expected = f"the rows of {edit.original} as they were built"
    Verdict("digest", holds_its_rows(state, build, edit), expected, "other rows", NOTHING_COMMITTED).require()
    names = [field.name for field in state.schema.fields if field.field_id in build.field_ids]
    filled = dict.fromkeys(names, edit.planned_positions())
    require_carried(state, state.data_files[edit.original], edit.written_positions(), outputs, filled)
    return replace(edit, outputs=outputs)
