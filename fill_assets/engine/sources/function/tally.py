"""Counts what a function has returned and raised, and stops one that is plainly wrong. No I/O."""

import threading
from collections import Counter

from fill_assets.engine.sources.function.calls import Caller, Failure
from fill_assets.errors import Refused

FIRST_RESULTS = 8
"""If none of so many fits the column, the function returns the wrong type."""
FEWEST_FAILURES = 50
_NEARLY_ALL = 0.95
_WAY_ON = "Correct it and rerun; the results so far are checkpointed."


class Tally:
    def __init__(self, caller: Caller, fewest_failures: int = FEWEST_FAILURES) -> None:
        self._name, self._on_error, self._fewest_failures = caller.name, caller.settings.on_error, fewest_failures
        self.counts = Counter[str]()
        """Rows: `asked` for, `found` in the checkpoint, `called` for, `failed`, `fit` and `unfit`."""
        self.first_failure: Failure | None = None
        self.first_unfit = ""
        self._mutex = threading.Lock()

    def count(self, name: str, rows: int) -> None:
        with self._mutex:
            self.counts[name] += rows

    def note_failure(self, failure: Failure) -> None:
        self.first_failure = self.first_failure or failure
        self.count("failed", 1)
        if self._on_error == "fail":
            raise Refused(
                f"{self._name} failed for {failure.inputs}:{failure}{_WAY_ON}",
                'To leave such rows as they are, decorate it with fill_assets.function(on_error="skip").',
            )
        failed, tried = self.counts["failed"], self.counts["called"] + self.counts["found"]
        if failed >= max(self._fewest_failures, _NEARLY_ALL * tried):
            raise Refused(
                f"{self._name} failed for {failed:,} of its first {tried:,} rows, so it was stopped. "
                f"For {failure.inputs}:{failure}{_WAY_ON}"
            )

    def note_unfit(self, unfit: list[str]) -> None:
        self.first_unfit = self.first_unfit or next(iter(unfit), "")
        self.count("unfit", len(unfit))
        if self.counts["unfit"] >= FIRST_RESULTS:
            self.require_some_fit()

    def require_some_fit(self) -> None:
        if self.counts["unfit"] and not (self.counts["fit"] or self.counts["found"]):
            raise Refused(f"No result of {self._name} fits its column: {self.first_unfit}. Return the column's type.")
