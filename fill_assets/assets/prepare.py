"""`fill`, `fill_files`, `fill_conflicts` and `fill_refusals`, which one prepare makes together, and their checks."""

from typing import Any

import dagster as dg

from fill_assets import plugin
from fill_assets.assets import config, view
from fill_assets.assets.graph import SCOPES, Graph
from fill_assets.assets.layout import columns_of
from fill_assets.assets.step import Results, Step, run, with_totals
from fill_assets.assets.view import FILL
from fill_assets.engine.prepare.outputs import FILES_SCHEMA
from fill_assets.engine.report.result import FillResult
from fill_assets.request import PrepareOptions, Request
from fill_assets.scope import Scope
from fill_assets.state.spec import FILE, POSITION

_KEY = {"(the key and the version)": "as in the table"}
_OUTPUTS = {
    FILL: (
        "Each row to change: where it is, and its new values.",
        _KEY | {FILE: "string", POSITION: "long", "(each column to fill)": "as in the table"},
    ),
    "fill_files": ("The snapshot's data files, and the batches they will be written in.", columns_of(FILES_SCHEMA)),
    "fill_conflicts": (
        "Cells left alone because the source rows of their version disagree.",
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
        yield from run(graph, context, _prepared)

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
            current="The scope's latest fill has not failed. If it is the current one, it is not outdated either.",
        ),
        required_resource_keys=graph.resources,
        can_subset=True,
    )
    def check(context: dg.AssetCheckExecutionContext) -> Any:
        yield from run(graph, context, lambda step: with_totals(step, _checked(step)))

    return check


def _prepared(step: Step) -> Results:
    def prepare() -> FillResult:
        request = step.request.within(Scope.from_key(step.partitions[0]))
        if plugin.is_for(request):
            request = plugin.comments().with_staged_read(step.work, request)
        return step.service.prepare(request, step.options(PrepareOptions))

    return view.after(step, prepare)


def _checked(step: Step) -> Results:
    """The chosen scopes, or else all of them. A prepare that cannot be written fails the run."""
    state = step.service.table()
    for key, prepared in view.latest_by_scope(step).items():
        if step.partitions and key not in step.partitions:
            continue
        now = view.standing_of(step, prepared, state)
        if not prepared.is_current:
            yield from view.checks_of_earlier(key, now, [])
            continue
        results = view.checks_of_current(step, now, state, reads_the_file=True)
        yield from results
        for checked in results:
            if checked.verdict.name in ("digest", "counts_add_up", "snapshot_usable"):
                checked.verdict.require()
