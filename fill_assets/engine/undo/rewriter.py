"""Writes the files of an undo by cells as a fill writes its own, here or on a cluster."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fill_assets import executor
from fill_assets.engine.build.build_queue import build_on_worker
from fill_assets.engine.build.file_changes import FileChanges
from fill_assets.engine.build.file_editor import edit_file
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.reporter import Reporter
from fill_assets.state.build import PREIMAGE, Edit

ChangesIn = Callable[[FillFile, str], FileChanges]
"""Gives the changes that a fill has for one data file."""


@dataclass(frozen=True)
class Rewriter:
    sink: Sink
    scratch: Path
    """A folder for the inverse fill."""
    reporter: Reporter

    def edits(self, batch: int, changes_in: ChangesIn, fill: FillFile) -> list[Edit]:
        edits = self.sink.each(partial(self._edit, changes_in, fill), fill.rows_by_file())
        for reason in {edit.not_in_store for edit in edits if edit.not_in_store}:
            self.reporter.say(f"The undo of batch {batch} was uploaded and not copied in the store, since {reason}.")
        return edits

    def _edit(self, changes_in: ChangesIn, fill: FillFile, path: str) -> Edit:
        changes, runner = changes_in(fill, path), executor.current()
        if not runner.is_remote:
            return edit_file(self.sink, changes)[0]
        fill.extract([path], of_the_file := io.BytesIO(), PREIMAGE)
        edit = runner.call(build_on_worker, changes.for_another_fill(), of_the_file.getvalue())
        self.sink.adopt(output.path for output in edit.outputs)
        return edit
