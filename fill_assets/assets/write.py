"""`batch_commits`, and the ops that settle and undo batches."""

import dagster as dg

from fill_assets.assets import graph
from fill_assets.assets.partitions import batch_key, parse_batch_key
from fill_assets.engine import options
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.journal.recovery import Verdicts
from fill_assets.engine.journal.states import Batch
from fill_assets.engine.prepare.receipt import require_current
from fill_assets.engine.write.undo import undo
from fill_assets.engine.write.writing import Options, write
from resources.catalog.client import Catalog
from resources.errors import Refused, UsageError
from resources.lock import Lock
from resources.reporter import Reporter
from resources.workdir import WorkDir

ASSET = "batch_commits"
CHECKS = {
    "snapshot": "The commit is the one child of the checked snapshot, with exactly the batch's files.",
    "count": "The commit adds as many live rows as it removes, and changes as many as were planned.",
    "digest": "The new rows equal the old ones with the plan applied, on every column.",
}
_JOURNAL_COLUMNS = {
    "batch": "int",
    "state": "string",
    "files": "list<string>",
    "snapshot_before": "long",
    "snapshot_after": "long",
    "rows_changed": "long",
    "superseded": "long",
}


class WriteConfig(dg.Config):
    batch_bytes: int = options.BATCH_BYTES
    by_file: bool = True
    clear_failure: bool = False
    build_only: bool = False
    strict: bool = False
    max_batches: int | None = None
    writers: int = options.WRITERS
    scheduler: str | None = None
    every_batch: bool = False
    accept_drift: bool = False
    batch: int | None = None
    prepare: str | None = None

    def as_options(self) -> Options:
        stated = self.model_dump(exclude={"by_file", "every_batch"})
        return Options(**{**stated, "batch_bytes": self.batch_bytes if self.by_file else None})


class UndoConfig(dg.Config):
    batch: int
    expected_snapshot: str
    """Text, because the UI would round a 19-digit number."""
    prepare: str | None = None


@dg.multi_asset(
    name=ASSET,
    specs=[
        dg.AssetSpec(
            ASSET,
            description="One batch of a prepare, built, verified and committed as one snapshot of the table.",
            deps=graph.after("fill", "fill_files"),
            partitions_def=graph.BY_BATCH,
            skippable=True,
            metadata={"dagster/column_schema": dg.TableSchema.from_name_type_dict(_JOURNAL_COLUMNS)},
        )
    ],
    check_specs=graph.check_specs(ASSET, graph.BY_BATCH, **CHECKS),
    can_subset=True,
    backfill_policy=dg.BackfillPolicy.single_run(),
)
@graph.reported
def batch_commits(
    context: dg.AssetExecutionContext,
    config: WriteConfig,
    work: dg.ResourceParam[WorkDir],
    catalog: dg.ResourceParam[Catalog],
    lock: dg.ResourceParam[Lock],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    if not context.selected_asset_keys:
        raise Refused("These checks are made by the commit itself. To check a committed batch again, run `audit`.")
    journal = Journal(work, require_current(work).receipt.prepare_id)
    numbers = [n for prepare_id, n in map(parse_batch_key, context.partition_keys) if prepare_id == journal.prepare_id]
    if not numbers:
        raise Refused(f"These batches are of an earlier prepare. Choose those of {journal.prepare_id}.")
    verdicts: Verdicts = {}
    try:
        write(work, catalog, lock, config.as_options(), reporter, verdicts, None if config.every_batch else numbers)
    finally:  # Events are slow to store, so they wait until the commits, and the need for the lock, are over.
        batches = journal.batches()
        chosen = {batch_key(journal.prepare_id, n): batches[n] for n in numbers if n in batches}
        if [batch.state for batch in chosen.values()] == ["verified"] * len(context.partition_keys):
            for key, batch in chosen.items():
                context.add_asset_metadata(_facts(batch), ASSET, key)
            yield dg.MaterializeResult(asset_key=ASSET)
        else:  # A result would count for every partition of the run.
            yield from (_event(journal, batch) for batch in chosen.values())
        for key, batch in chosen.items():
            for verdict in verdicts.get((journal.prepare_id, batch.number), ()):
                yield graph.check_event(ASSET, key, verdict if verdict.name in CHECKS else verdict.named("digest"))
    if unknown := [number for number in numbers if number not in batches and not config.every_batch]:
        raise Refused(f"With this batch_bytes the prepare has no batch {unknown[0]}. Its files are in the others.")


def _event(journal: Journal, batch: Batch) -> dg.AssetMaterialization | dg.AssetObservation:
    kind = dg.AssetMaterialization if batch.state == "verified" else dg.AssetObservation
    return kind(ASSET, partition=batch_key(journal.prepare_id, batch.number), metadata=_facts(batch))


def _facts(batch: Batch) -> dict[str, str | int]:
    line = batch.last
    facts = {
        "state": batch.state,
        "reason": line.reason,
        "snapshot": line.snapshot_after and str(line.snapshot_after),
        "parent snapshot": str(line.snapshot_before),
        "rows changed": line.rows_changed,
        "rows superseded": line.superseded,
        "source files": len(line.files),
        "new files": len(line.new_files),
    }
    return {name: value for name, value in facts.items() if value is not None}


@dg.op(out={})
@graph.reported
def settle_batches(
    config: WriteConfig,
    work: dg.ResourceParam[WorkDir],
    catalog: dg.ResourceParam[Catalog],
    lock: dg.ResourceParam[Lock],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    """A write with no batch left to select: it still settles, clears and reports what the journals hold."""
    write(work, catalog, lock, config.as_options(), reporter)
    reporter.say("No batch is left to write.")
    yield from ()


@dg.op(out={})
@graph.reported
def undo_batch(
    config: UndoConfig,
    work: dg.ResourceParam[WorkDir],
    catalog: dg.ResourceParam[Catalog],
    lock: dg.ResourceParam[Lock],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    """Restores one batch's rows as a new commit."""
    if not config.expected_snapshot.strip().isdecimal():
        raise UsageError(f"expected_snapshot is {config.expected_snapshot!r}. Give the table's current snapshot id.")
    journal, batch = undo(work, catalog, lock, config.batch, int(config.expected_snapshot), config.prepare, reporter)
    reporter.say(f"Batch {batch.number} of {journal.prepare_id} is undone, as snapshot {batch.last.snapshot_after}.")
    yield _event(journal, batch)
