"""`fill`, `fill_files`, `fill_conflicts` and `fill_refusals`, which one prepare makes together, and their checks."""

from pathlib import Path

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq

from fill_assets.assets import graph, partitions
from fill_assets.comments.record.columns import DATE, FILL_COLUMNS, ID
from fill_assets.comments.record.copy import PART_SCHEMA
from fill_assets.comments.record.profile import load_profile
from fill_assets.comments.record.scope import Scope
from fill_assets.comments.typed import fill_schema
from fill_assets.engine import options
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.prepare import checks, receipt, summary
from fill_assets.engine.prepare.batches import batches_left, source_files
from fill_assets.engine.prepare.preparing import FILES_SCHEMA, prepare
from fill_assets.engine.prepare.rules import CONFLICTS_SCHEMA, REFUSALS_SCHEMA
from fill_assets.engine.sections import as_text
from resources.catalog.client import Catalog
from resources.errors import Refused
from resources.reporter import Reporter
from resources.workdir import WorkDir


class PrepareConfig(dg.Config):
    reads: str | None = None
    profile: str = options.PROFILE


comments_table = dg.AssetSpec(
    "comments_table",
    description="The Iceberg table, which the ETL owns. A sensor records each of its snapshots here.",
    metadata=graph.column_schema(pa.schema(map(PART_SCHEMA.field, (ID, DATE, *FILL_COLUMNS)))),
)


def _spec(key: str, schema: pa.Schema, description: str) -> dg.AssetSpec:
    return dg.AssetSpec(
        key,
        description=description,
        deps=[*graph.after("staged_reads"), comments_table],
        partitions_def=graph.BY_SCOPE,
        metadata=graph.column_schema(schema),
    )


@dg.multi_asset(
    specs=[
        _spec("fill", fill_schema(PART_SCHEMA, FILL_COLUMNS), "Each row to change: where it is, and its new values."),
        _spec("fill_files", FILES_SCHEMA, "The snapshot's data files, and the batches they will be written in."),
        _spec("fill_conflicts", CONFLICTS_SCHEMA, "Cells left alone because the copies of their version disagree."),
        _spec("fill_refusals", REFUSALS_SCHEMA, "Cells left alone because the read value may not take their place."),
    ]
)
@graph.reported
def fill(
    context: dg.AssetExecutionContext,
    config: PrepareConfig,
    work: dg.ResourceParam[WorkDir],
    catalog: dg.ResourceParam[Catalog],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    reads = Path(config.reads).expanduser().resolve() if config.reads else None
    profile = load_profile(config.profile, work.profiles)
    prepared = prepare(work, catalog, reads, profile, Scope.from_key(context.partition_key), reporter)
    result = prepared.receipt
    partitions.set_batches(context.instance, work, partitions.batch_keys_left(work))
    sections = {
        "fill": [summary.rows(result), summary.cells(result), summary.changes(prepared)],
        "fill_conflicts": [summary.conflicts(prepared)],
        "fill_refusals": [summary.refusals(prepared)],
        "fill_files": [summary.batches(batches_left(source_files(prepared), {}, options.BATCH_BYTES))],
    }
    reporter.say(f"Prepared {result.prepare_id}: {result.rows_to_fill:,} rows to fill in {result.table}.")
    reporter.say(as_text(section for of_asset in sections.values() for section in of_asset))
    for key, of_asset in sections.items():
        path = prepared.folder / f"{key.removeprefix('fill_')}.parquet"
        file = pq.ParquetFile(path)
        facts = {
            "prepare": result.prepare_id,
            "snapshot": str(result.snapshot),
            "profile": result.profile,
            "dagster/row_count": file.metadata.num_rows,
            "path": dg.MetadataValue.path(path),
        }
        metadata = facts | graph.as_metadata(of_asset) | graph.column_schema(file.schema_arrow)
        yield dg.MaterializeResult(asset_key=key, metadata=metadata)


@dg.multi_asset_check(
    specs=graph.check_specs(
        "fill",
        graph.BY_SCOPE,
        digest="fill.parquet has the SHA-256 that prepare.json states.",
        counts_add_up="fill.parquet holds the rows and cells that prepare.json states.",
        no_drift="The source mostly agrees with the values that the table already holds.",
        snapshot_usable="The table and its schema are the same, and still have every file that is left to change.",
    )
)
@graph.reported
def fill_checks(
    context: dg.AssetCheckExecutionContext,
    work: dg.ResourceParam[WorkDir],
    catalog: dg.ResourceParam[Catalog],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    prepared = receipt.require_current(work)
    if prepared.receipt.scope != context.partition_key:
        raise Refused(f"The current prepare is of the scope {prepared.receipt.scope}. Check that partition instead.")
    verdicts = [checks.digest_matches(prepared)]
    if verdicts[0].passed:
        journaled = Journal(work, prepared.receipt.prepare_id).batches()
        verdicts.append(checks.counts_add_up(prepared))
        verdicts.append(checks.snapshot_usable(prepared, journaled, catalog.load()))
    yield from graph.results_then_refusal("fill", verdicts)
    if not (drift := checks.no_drift(prepared)).passed:
        reporter.say(str(drift))
    yield graph.check_result("fill", drift)
