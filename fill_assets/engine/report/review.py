"""A prepare as the terminal and the UI show it for review."""

from dataclasses import dataclass

from fill_assets.advice import Text
from fill_assets.engine.build import traffic
from fill_assets.engine.build.file_changes import is_copy_on_write
from fill_assets.engine.prepare import summary
from fill_assets.engine.prepare.batches import batches_left, originals_of
from fill_assets.engine.sections import Section
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import BuildOptions
from fill_assets.state.receipt import Prepared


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
        traffic.forecast(state, made, plans, copy_on_write, options.copy_in_store),
    )
