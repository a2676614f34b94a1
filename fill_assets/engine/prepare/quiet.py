"""A run of a named fill that has nothing to do, and how that is told without a prepare."""

import tempfile
from dataclasses import replace
from pathlib import Path

from fill_assets.engine.context import Context
from fill_assets.engine.prepare import basis
from fill_assets.engine.prepare.identity import Asked
from fill_assets.engine.sources.values import Source
from fill_assets.errors import Refused
from fill_assets.reporter import counted
from fill_assets.request import PrepareOptions, Request, Results, RunOptions
from fill_assets.state.coverage import Coverage


class NothingToDo(Refused):
    """No prepare was stored. A front end says so, and ends well."""

    def __init__(self, name: str, cells_left: int = 0) -> None:
        left = f" It still leaves {counted(cells_left, 'cell')}, for conflicts or refusals." if cells_left else ""
        super().__init__(f"Nothing to do: {name} has no row to fill.{left}")
        self.name, self.cells_left = name, cells_left


def is_plain_run(options: PrepareOptions) -> bool:
    """Only such a run may end with no prepare. Any other is asked to show one, or to start afresh."""
    if not isinstance(options, RunOptions):
        return False
    shows_a_prepare = options.dry_run or options.build_only or options.preview is not None
    return not (shows_a_prepare or options.again or options.clear_failure or options.results == Results.DISCARD)


def is_quiet(context: Context, source: Source, request: Request, coverage: Coverage) -> bool:
    """Whether the table and the source are as the fill's last run left them.

    That run has checked the snapshot's files and the journals, and a batch can fail in the table only by a later
    commit. So neither the manifests nor the journals are read.
    """
    context.policy.require_lock()
    state = context.catalog.load()
    if state.snapshot_id != coverage.quiet_at:
        return False
    context.catalog.require_fillable()
    context.policy.require_allowed()
    without_files = replace(state, snapshot=None)
    with tempfile.TemporaryDirectory(prefix="fill-") as scratch:
        values = source.open(without_files, request, Path(scratch))
    asked = Asked.of(state, values, request, again=False)
    if values.spec.added or basis.why_functions_unsteady(values):
        return False
    return basis.digest_of(state, values, asked) == coverage.basis
