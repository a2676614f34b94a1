"""A prepare as the terminal and the UI show it for review."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyiceberg.schema import Schema, index_by_id

from fill_assets.advice import Advice, Option, Text
from fill_assets.engine.build.file_changes import is_copy_on_write
from fill_assets.engine.prepare import summary
from fill_assets.engine.prepare.batches import BatchPlan, batches_left, is_replaced_whole, originals_of
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.sections import Section
from fill_assets.iceberg import multipart
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import BuildOptions
from fill_assets.state.receipt import FILL, Prepared


@dataclass(frozen=True)
class Review:
    changes: list[Section]
    conflicts: Section
    refusals: Section
    batches: Section
    traffic: Text | None
    """What a write would move to and from a bucket."""

    @property
    def sections(self) -> list[Section]:
        return [*self.changes, self.conflicts, self.refusals, self.batches]


def of_prepare(made: Prepared, state: TableState, options: BuildOptions) -> Review:
    """With a cluster, this machine opens no data file, so the sample leaves out the cells that a formula read."""
    copy_on_write = is_copy_on_write(state, options.mode, made.receipt)
    plans = batches_left(originals_of(made), {}, options.batch_limit)
    sample = summary.changes(made, None if options.scheduler else state)
    counts = [summary.rows(made.receipt), summary.cells(made.receipt), summary.new_columns(made.receipt)]
    return Review(
        [*counts, sample, summary.unmatched(made)],
        summary.conflicts(made),
        summary.refusals(made),
        summary.batches(made, plans, copy_on_write),
        _traffic(state, made, plans, copy_on_write, options.copy_in_store),
    )


def _bytes_moved(
    state: TableState, prepared: Prepared, plans: Sequence[BatchPlan], copy_on_write: bool
) -> tuple[int, int]:
    """Forecast the bytes without copying in the store, and with it. Other bytes go down, up, and down again."""
    spec = prepared.receipt.spec.whole
    fill = FillFile(prepared.file(FILL))
    plain = in_store = 0
    key, changed = (
        index_by_id(Schema(*(f for f in state.schema.fields if f.name in names)))
        for names in (spec.identity, spec.columns)
    )
    for original in (original for plan in plans for original in plan.files):
        if (file := state.data_files.get(original.path)) is None:
            continue
        new, sizes = fill.value_bytes(original.path, prepared.receipt.columns), file.column_sizes or {}
        whole = original.bytes + 2 * (original.bytes_to_write(copy_on_write) + new)
        # Each row group's changed chunks take one part with them, and the last part is half as large on average.
        along = (len(file.split_offsets or [0]) - 0.5) * multipart.part_size(original.bytes)
        copied = 3 * int(along + sum(sizes.get(n, 0) for n in changed)) + 2 * new + sum(sizes.get(n, 0) for n in key)
        plain += whole
        in_store += min(whole, copied) if is_replaced_whole(original.changes, original.rows, copy_on_write) else whole
    return plain, in_store


def _traffic(
    state: TableState, prepared: Prepared, plans: Sequence[BatchPlan], copy_on_write: bool, in_store: bool
) -> Text:
    """Say how much the write will move, unless the table is on this machine's disk."""
    if not plans or state.store.on_disk(path := plans[0].paths[0]):
        return ""
    plain, least = _bytes_moved(state, prepared, plans, copy_on_write)
    can_copy = multipart.why_not(state.store, path) is None
    chosen = least if in_store and can_copy else plain
    moved = f"The write will move about {chosen / 1e6:,.1f} MB through the machine that builds."
    if in_store or not can_copy or 2 * least > plain:
        return moved
    return Advice("{} With {}, it would be about {} MB.", moved, Option("copy-in-store", True), f"{least / 1e6:,.1f}")
