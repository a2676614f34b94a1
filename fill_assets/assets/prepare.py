"""`fill`, `fill_files`, `fill_conflicts` and `fill_refusals`, which one prepare makes together, and their checks."""

from typing import Any

import dagster as dg
import pyarrow.parquet as pq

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
from fill_assets.engine.prepare import checks
from fill_assets.engine.prepare.outputs import FILES_SCHEMA
from fill_assets.engine.report import review
from fill_assets.engine.report.result import as_data
from fill_assets.engine.verdict import Verdict
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import BuildOptions, FromArchive, PrepareOptions, Request
from fill_assets.scope import Scope
from fill_assets.state import fills, receipt
from fill_assets.state.journal import Journal
from fill_assets.state.spec import FILE, POSITION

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
        config_schema=config.TABLE | config.schema_of(Request, PrepareOptions),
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
    request = step.request.within(Scope.from_key(step.partitions[0]))
    if isinstance(source := request.source, FromArchive) and source.reads is None:
        staged = source.model_copy(update=staged_for(step, source.profile))
        request = request.model_copy(update={"source": staged})
    result = step.service.prepare(request, step.options(PrepareOptions))
    step.reporter.result(lambda: as_data(result))
    if result.counts:
        yield from recorded(step)


def recorded(step: Step) -> Results:
    """The current prepare, as its four assets."""
    made, state = receipt.require_current(step.work), step.service.table()
    result, shown = made.receipt, review.of_prepare(made, state, step.options(BuildOptions))
    sections = {
        FILL: shown.changes,
        "fill_conflicts": [shown.conflicts],
        "fill_refusals": [shown.refusals],
        "fill_files": [shown.batches],
    }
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


def checked(step: Step) -> Results:
    """The files of an earlier prepare may be gone, so its scope has only the check `current`."""
    made, state = receipt.require_current(step.work), step.service.table()
    scope = made.receipt.scope
    yield from (c for c in view.of_fills(step, state) if c.partition in (step.partitions or [scope]))
    if scope in (step.partitions or [scope]):
        yield from checked_or_refused(FILL, scope, soundness(step, made, state))
        yield Checked(FILL, scope, checks.no_drift(made))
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
