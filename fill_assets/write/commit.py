"""The one way to a commit, for fill and undo alike: journal it, send it, and learn from the table what became of it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from pyiceberg.table.snapshots import Snapshot

from fill_assets.journal import recovery
from fill_assets.journal.journal import Journal
from fill_assets.journal.outcome import NotLanded, outcome
from fill_assets.journal.states import Attempt, Line
from fill_assets.verdict import Verdict
from resources.catalog.client import Answer, Catalog, Rejected
from resources.catalog.new_file import other_than
from resources.catalog.state import TableState
from resources.errors import Refused, Unfinished
from resources.http import retries
from resources.lock import Lock
from resources.workers import in_order, threads

_FIRST_PAUSE = 0.25


@dataclass(frozen=True)
class Committer:
    catalog: Catalog
    lock: Lock

    def commit(self, journal: Journal, pending: Line, state: TableState) -> list[Verdict] | None:
        """Journal and send a new attempt. Return its checks if it landed, or None if another commit came first."""
        self.lock.holder()
        journal.append(pending)
        return self._send(journal, pending, state, sent_before=False)

    def resend(self, journal: Journal, pending: Line, state: TableState) -> list[Verdict] | None:
        """Send an earlier run's attempt again, unchanged: of the two requests, at most one can land."""
        assert pending.attempt is not None
        if missing := missing_file(state, pending.attempt):
            raise Refused(
                f"Batch {pending.batch} of prepare {journal.prepare_id} is pending, and its file {missing} is gone. "
                "Restore the file, or rerun after the table's next commit, which ends the attempt."
            )
        return self._send(journal, pending, state, sent_before=True)

    def _send(self, journal: Journal, pending: Line, state: TableState, sent_before: bool) -> list[Verdict] | None:
        attempt = pending.attempt
        assert attempt is not None
        for sends in range(1 + retries()):
            self.lock.holder()
            try:
                answer = self.catalog.commit(state, Snapshot.model_validate(attempt.snapshot))
            except Rejected:
                if not (sent_before or sends) and outcome(self.catalog.load(), attempt) is NotLanded.OPEN:
                    recovery.abandon(journal, pending, "the catalog rejected the request")
                raise
            state = self.catalog.load()
            if state.uuid != pending.table_uuid:
                raise Refused(f"{state.name} was rebuilt during the commit. Run `fill-comment-fields prepare` again.")
            result = outcome(state, attempt)
            if isinstance(result, Snapshot):
                watched = answer is Answer.ACCEPTED and not sent_before
                return recovery.record_landed(journal, pending, state, result, watched=watched)
            if result is NotLanded.LOST:
                recovery.abandon(journal, pending, "another commit came first")
                return None
            if result is NotLanded.UNTOLD:
                raise recovery.cannot_tell(journal, pending)
            if sends < retries():
                time.sleep(_FIRST_PAUSE * 2**sends)
        raise Unfinished(
            f"The catalog gave no clear answer to the commit of batch {pending.batch}, which may yet land. "
            "It stays pending and its files are kept; run the same command again."
        )


def missing_file(state: TableState, attempt: Attempt) -> str | None:
    """A file of the attempt that storage no longer has at its size."""
    with threads(8) as pool:
        found = list(in_order(state.store.size, attempt.sizes, pool))
    pairs = zip(attempt.sizes.items(), found, strict=True)
    return next((path for (path, size), stored in pairs if stored is None or size not in (-1, stored)), None)


def require_files(state: TableState, attempt: Attempt) -> None:
    if missing := missing_file(state, attempt):
        raise Refused(f"The new file {missing} is gone or has another size. Nothing was committed.")


def delete_unreferenced(catalog: Catalog, paths: Iterable[str]) -> list[str]:
    """Delete those of our files that no snapshot references as of now, and return them."""
    state = catalog.load()
    doomed = other_than(paths, state.referenced())
    for path in doomed:
        state.store.delete(path)
    return doomed
