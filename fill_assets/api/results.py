"""The result of a fill in Python, with the steps that can follow it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from html import escape
from typing import Any

from pyiceberg.table import Table
from tabulate import tabulate

from fill_assets.api.in_python import service_of, worded_for_python
from fill_assets.engine.commit.fill_writer import Selection
from fill_assets.engine.report.result import Audit, FillResult, Undo
from fill_assets.errors import Refused, UsageError
from fill_assets.request import AuditOptions, PreviewOptions, UndoOptions, WriteOptions
from fill_assets.service import Service


@dataclass(frozen=True, repr=False, kw_only=True)
class Result(FillResult):
    """Each method takes the flags of its command as arguments."""

    _table: Table = field(compare=False)

    @classmethod
    def of(cls, result: FillResult, table: Table) -> "Result":
        result.sections()  # They stay readable whatever becomes of the work directory.
        return cls(**vars(result), _table=table)

    def __repr__(self) -> str:
        lines = [f"Fill {self.name}", self.summary, *map(str, self.forecasts)]
        if self.commits:
            lines.append(f"Commits: {len(self.commits)}, the last as snapshot {self.commits[-1].snapshot_id}.")
        if self.preview:
            lines += [f"{engine}: {query}" for engine, query in self.preview.queries.items()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        paragraphs = [f"<p>{escape(line)}</p>" for line in repr(self).splitlines()]
        tables = [
            f"<h4>{escape(section.title)}</h4>{tabulate(section.rows, 'keys', 'html', disable_numparse=True)}"
            for section in self.sections()
            if section.rows
        ]
        return "".join([*paragraphs, *tables])

    def write(self, **options: Any) -> "Result":
        """Publish the very files that were previewed, whatever other writers have done since."""
        with self._service() as service:
            if self.preview is None:
                raise Refused("This fill has no preview to publish. To write it, call backfill.")
            return Result.of(service.write(WriteOptions.of(options), Selection(self.preview.prepare_id)), self._table)

    def drop_preview(self) -> None:
        """Remove the branch, and publish nothing."""
        with self._service() as service:
            if self.preview:
                service.preview(PreviewOptions(branch=self.preview.branch, drop=True, fill=self.name))

    def audit(self, **options: Any) -> Audit:
        """Prove each commit from the table's history with DuckDB, or raise FillError."""
        with self._service() as service:
            if self._never_committed:
                raise Refused("The audit proved nothing: this fill made no commit.")
            return service.audit(AuditOptions.of(self._of_this_fill(options)))

    def undo(self, skip_changed: bool = False, expected_snapshot: int | None = None, **options: Any) -> Undo:
        """Take every commit back, newest first, each as a new commit."""
        if self._never_committed:
            return Undo([], 0, 0, [])
        options |= {"skip_changed": skip_changed, "expected_snapshot": expected_snapshot}
        with self._service() as service:
            return service.undo(UndoOptions.of(self._of_this_fill(options)))

    def forget(self) -> None:
        """Delete every cell value that the work directory holds of this fill. It can then not be undone."""
        with self._service() as service:
            service.forget(self.name)

    @property
    def _never_committed(self) -> bool:
        """A run that stored no prepare has no counts, and does not list its fill's earlier commits."""
        return bool(self.counts) and not self.commits

    def _of_this_fill(self, options: dict[str, Any]) -> dict[str, Any]:
        if chosen := sorted(options.keys() & {"fill", "batch", "prepare"}):
            raise UsageError(f"A result acts on its whole fill, so it takes no `{chosen[0]}`. open_fill gives another.")
        return options | {"fill": self.name}

    @contextmanager
    def _service(self) -> Iterator[Service]:
        with worded_for_python():
            try:
                yield service_of(self._table, self.workdir)
            finally:
                self._table.refresh()
