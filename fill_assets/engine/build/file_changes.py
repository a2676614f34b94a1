"""The changes to one data file, which a fill and an undo both hand to the same code, and their write mode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import pyarrow as pa
from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import Mode
from fill_assets.state.receipt import Receipt
from fill_assets.state.spec import FillSpec

_MODE_PROPERTIES = ("write.update.mode", "write.merge.mode")


@dataclass(frozen=True)
class FileChanges:
    state: TableState
    spec: FillSpec
    fill: FillFile
    path: str
    copy_on_write: bool = False
    """No delete file may be written for them."""
    copy_in_store: bool = False
    erases: bool = False
    """The fill blanks values, which a deleted row of this file may hold too."""

    @property
    def file(self) -> DataFile:
        return self.state.data_files[self.path]

    @cached_property
    def positions(self) -> BitMap:
        return self.fill.positions(self.path)

    @cached_property
    def columns(self) -> list[str]:
        """Those with a changed cell in this file, in the table's order."""
        changed = self.fill.changed_columns(self.path, self.spec.columns)
        return [name for name in self.state.arrow_schema.names if name in changed]

    def for_another_fill(self) -> Callable[[FillFile], "FileChanges"]:
        """All of this but the fill, which is a file on this machine. So it can be sent to a worker."""
        return partial(
            FileChanges,
            self.state,
            self.spec,
            path=self.path,
            copy_on_write=self.copy_on_write,
            copy_in_store=self.copy_in_store,
            erases=self.erases,
        )

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        return self.fill.changes(self.path, {name: self.state.arrow_schema.field(name).type for name in names})


def is_copy_on_write(state: TableState, requested: Mode | None, receipt: Receipt | None) -> bool:
    """Choose the mode. Some engines cannot read delete files, so none is written unless the table's readers can."""
    if requested:
        return requested == Mode.COPY_ON_WRITE
    if receipt is not None and receipt.erased:
        return True  # A delete would only hide the value.
    modes = (state.table.properties.get(name, "").strip().lower() for name in _MODE_PROPERTIES)
    asks_for_deletes = Mode.MERGE_ON_READ in modes
    has_deletes = not state.deletes.is_empty
    source_prefers_deletes = receipt is not None and receipt.default_mode == Mode.MERGE_ON_READ
    return not (source_prefers_deletes or asks_for_deletes or has_deletes)
