"""`fill`, `fill_files`, `fill_conflicts` and `fill_refusals`, which one prepare makes together, and their checks."""

from typing import Any

import dagster as dg
import pyarrow.parquet as pq

from fill_assets.app.stated import Stated
from fill_assets.assets import config, view
from fill_assets.assets.graph import SCOPES, Graph
from fill_assets.assets.layout import shortened
from fill_assets.assets.stage import staged_for
from fill_assets.assets.step import (
    Checked,
    Made,
    Results,
    Step,
    as_metadata,
    checked_or_refused,
    column_schema,
    columns_of,
    run,
    with_totals,
)
from fill_assets.assets.view import FILL
from fill_assets.engine import options
from fill_assets.engine.build import traffic
from fill_assets.engine.build.mode import is_copy_on_write
from fill_assets.engine.prepare import checks, summary
from fill_assets.engine.prepare.batches import batches_left, originals_of
from fill_assets.engine.prepare.outputs import FILES_SCHEMA
from fill_assets.engine.prepare.preparer import prepare
from fill_assets.engine.sections import as_text
from fill_assets.engine.verdict import Verdict
from fill_assets.iceberg.table_state import TableState
from fill_assets.state import fills, receipt
from fill_assets.state.journal import Journal
from fill_assets.state.spec import FILE, POSITION, Scope

_KEY = {"(the key and the version)": "as in the table"}
_OUTPUTS = {
    FILL: (
        "Each row to change: where it is, and its new values.",
        _KEY | {FILE: "string", POSITION: "long", "(each column to fill)": "as in the table"},
    ),
    "fill_files": ("The snapshot's data files, and the batches they will be written in.", columns_of(FILES_SCHEMA)),
    "fill_conflicts": (
        "Cells left alone because the copies of their version disagree.",
        _KEY | {"column": "string", "keys": "list<string>", "values": "list<string>"},
    ),
    "fill_refusals": (
        "Cells left alone because the source's value may not take their place.",
        _KEY | dict.fromkeys(("column", "value", "reason"), "string"),
    ),
}


def table_spec(graph: Graph) -> dg.AssetSpec:
    about = "The Iceberg table, which other jobs write too. A sensor records each of its snapshots here."
    return graph.spec(graph.table, about, "table", None, _KEY, kind="iceberg")


def fill_asset(graph: Graph) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=graph.named(FILL),
        specs=[graph.spec(key, about, "fill", graph.by(SCOPES), columns) for key, (about, columns) in _OUTPUTS.items()],
        config_schema=config.PREPARE,
        required_resource_keys=graph.resources,
    )
    def asset(context: dg.AssetExecutionContext) -> Any:
        yield from run(graph, context, _materialized)

    return asset


def fill_checks(graph: Graph) -> dg.AssetsDefinition:
    @dg.multi_asset_check(
        name=graph.named("fill_checks"),
        specs=graph.checks(
            FILL,
            graph.by(SCOPES),
            digest="fill.parquet has the SHA-256 that prepare.json states.",
            counts_add_up="fill.parquet holds the rows and cells that prepare.json states.",
            no_drift="The source mostly agrees with the values that the table already holds.",
            snapshot_usable="The table and its schema are the same, and still have every file that is left to change.",
            fillable="Conflicts and refusals leave some value to fill.",
            current="The scope's latest fill is in the table, or can still be written.",
        ),
        required_resource_keys=graph.resources,
        can_subset=True,
    )
    def check(context: dg.AssetCheckExecutionContext) -> Any:
        yield from run(graph, context, lambda step: with_totals(step, checked(step)))

    return check


def _materialized(step: Step) -> Results:
    stated = Stated.of(step.config).within(Scope.from_key(step.partitions[0]))
    if stated.is_archive and "reads" not in step.config:
        stated = stated.but(**staged_for(step, stated.one("profile")))
    yield from prepared(step, stated)


def prepared(step: Step, stated: Stated) -> Results:
    catalog = step.catalog_to_prepare(stated)
    source, scheduler = stated.source(step.work), step.config.get("scheduler")
    made = prepare(
        step.work,
        catalog,
        step.policy(catalog),
        source,
        stated.request(),
        step.reporter,
        again=step.config["again"],
        scheduler=scheduler,
    )
    result, state = made.receipt, catalog.load()
    step.config["request"] = result.request  # For the write that may follow in this step.
    copy_on_write = is_copy_on_write(state, step.config.get("mode"), result)
    plans = batches_left(originals_of(made), {}, budget_of(step))
    sections = {
        FILL: [
            summary.rows(result),
            summary.cells(result),
            summary.changes(made, None if scheduler else state),
            summary.unmatched(made),
        ],
        "fill_conflicts": [summary.conflicts(made)],
        "fill_refusals": [summary.refusals(made)],
        "fill_files": [summary.batches(made, plans, copy_on_write)],
    }
    step.reporter.say(f"Prepared {result.fill_name}: {result.rows_to_fill:,} rows to fill in {result.table}.")
    step.reporter.say(as_text(section for of_asset in sections.values() for section in of_asset))
    if moved := traffic.forecast(state, made, plans, copy_on_write, step.config.get("copy_in_store", False)):
        step.reporter.say(moved)
    step.graph.add_partitions(step.instance, SCOPES, [result.scope])
    outcome = {"when prepared": dg.MetadataValue.text(view.judged(step, fills.named(step.work, None), state).summary)}
    for key, of_asset in sections.items():
        path = made.file(f"{key.removeprefix('fill_')}.parquet")
        file = pq.ParquetFile(path)
        facts = {
            "fill": dg.MetadataValue.text(result.fill_name),
            "prepare": result.prepare_id,
            "snapshot": str(result.snapshot),
            "source": dg.MetadataValue.text(result.reads if key == "fill_files" else shortened(result.reads)),
            **({"profile": result.profile} if result.profile else {}),
            "dagster/row_count": file.metadata.num_rows,
            "path": dg.MetadataValue.path(path.relative_to(step.work.root)),
        }
        yield Made(
            key,
            result.scope,
            outcome | as_metadata(of_asset) | facts | column_schema(file.schema_arrow),
            version=result.prepare_id,
        )
    yield from view.refresh(step, state)
    view.say_outcome(step, state)


def budget_of(step: Step) -> int | None:
    """That of the write which follows in this step, or else the default."""
    return step.config.get("batch_bytes", options.BATCH_BYTES) if step.config.get("by_file", True) else None


def checked(step: Step) -> Results:
    """The files of an earlier prepare may be gone, so its scope has only the check `current`."""
    made, state = receipt.require_current(step.work), step.catalog().load()
    scope = made.receipt.scope
    yield from (c for c in view.of_fills(step, state) if c.partition in (step.partitions or [scope]))
    if scope in (step.partitions or [scope]):
        yield from checked_or_refused(FILL, scope, soundness(step, made, state))
        if not (drift := checks.no_drift(made)).passed:
            step.reporter.warn(drift.advice)
        yield Checked(FILL, scope, drift)
        now = view.judged(step, fills.named(step.work, None), state)
        yield Checked(FILL, scope, view.fillable(now), dg.AssetCheckSeverity.WARN)


def soundness(step: Step, made: receipt.Prepared, state: TableState) -> list[Verdict]:
    if not (digest := checks.digest_matches(made)).passed:
        return [digest]
    journaled = Journal(step.work, made.receipt.prepare_id).batches()
    return [digest, checks.counts_add_up(made), checks.snapshot_usable(made, journaled, state)]


def checked_again(step: Step, state: TableState) -> Results:
    """Those verdicts on the current prepare that can change after it is made."""
    if made := receipt.whole_current(step.work):
        yield from (Checked(FILL, made.receipt.scope, verdict) for verdict in soundness(step, made, state))
