"""The jobs. Those that commit say so in their names: `write`, `undo`, and the two with `commit` in them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import dagster as dg

from fill_assets import request
from fill_assets.advice import Advice
from fill_assets.assets import config, prepare, view, write
from fill_assets.assets.graph import JOBS, Graph
from fill_assets.assets.step import Results, Step, run
from fill_assets.service import Service

_COMMITTING = ("write", "run", "preview", "undo")


@cache
def assets(graph: Graph) -> list[dg.AssetsDefinition | dg.AssetSpec]:
    makers: list[Callable[[Graph], dg.AssetsDefinition | dg.AssetSpec]] = []
    if graph.archive:
        from fill_assets.assets import archive

        makers += [archive.plan_asset, archive.read_asset, archive.stage_asset, archive.attributes_asset]
    makers += [prepare.table_spec, prepare.fill_asset, prepare.fill_checks, write.commits_asset]
    return [make(graph) for make in makers]


@cache
def jobs(graph: Graph) -> dict[str, Any]:
    def of_asset(job: str, asset: str, description: str) -> tuple[str, Any]:
        selection: dg.AssetSelection = dg.AssetSelection.assets(graph.key(asset)).required_multi_asset_neighbors()
        return job, dg.define_asset_job(graph.named(job), selection, description=description)

    def of_step(command: str, body: Callable[[Step], Results], schema: Any, description: str) -> tuple[str, Any]:
        job, op = JOBS[command]
        commits = command in _COMMITTING
        description = f"COMMITS to the table. {description}" if commits else description

        @dg.op(
            name=graph.named(op),
            description=description,
            out={},
            config_schema=schema,
            required_resource_keys=graph.resources,
            pool=graph.commits if commits else None,
        )
        def step(context: dg.OpExecutionContext) -> Any:
            yield from run(graph, context, body)

        return job, dg.GraphDefinition(graph.named(job), description=description, node_defs=[step]).to_job()

    def of_service(
        command: str, method: Callable[[Service, request.M], Any], model: type[request.M], description: str
    ) -> tuple[str, Any]:
        def body(step: Step) -> Results:
            return view.after(step, lambda: method(step.service, step.options(model)))

        return of_step(command, body, config.schema_of(model), description)

    of_archive = [
        of_asset(*JOBS["plan"], "Cuts the manifest's comment keys into chunks."),
        of_asset(*JOBS["read"], "Reads chunks from the archive."),
        of_asset(*JOBS["stage"], "Writes the one file that a runner needs of the read."),
        of_asset(*JOBS["attributes"], "Writes comment_attributes.parquet."),
    ]
    of_fill = [
        of_step(
            "prepare",
            _for_review,
            config.TABLE | config.schema_of(request.Request, request.ReadAndPrepareOptions),
            "Step 1 of 2: reads the source, works out every change and stops. It commits nothing.",
        ),
        of_step(
            "write",
            lambda step: view.after(step, lambda: write.write(step)),
            write.WRITE_CONFIG,
            "Step 2 of 2: builds, verifies, commits and audits every batch of the current prepare.",
        ),
        of_step(
            "run",
            lambda step: view.after(step, lambda: step.service.run(step.request, step.options(request.RunOptions))),
            config.TABLE | config.schema_of(request.Request, request.RunOptions, audit=True),
            "Both steps with no review, preparing again if other writers overtake it.",
        ),
        of_service(
            "preview",
            Service.preview,
            request.PreviewOptions,
            "Only to a branch, on which the current prepare can be queried. Main does not move.",
        ),
        of_asset("prepare", view.FILL, "Works out the changes for one scope. It commits nothing."),
        of_asset("write", view.COMMITS, "COMMITS to the table: the chosen batches."),
        of_service("undo", Service.undo, request.UndoOptions, "Takes a fill back, or one batch."),
        of_service("audit", Service.audit, request.AuditOptions, "Audits every batch that stands committed."),
        of_service(
            "settle",
            Service.reconcile,
            request.ReconcileOptions,
            "Finds out what became of pending batches, and clears failures if asked to. It commits nothing.",
        ),
        of_step("status", _refreshed, {}, "Brings what the UI shows up to date. It changes nothing."),
    ]
    return dict([*of_archive, *of_fill] if graph.archive else of_fill)


def _for_review(step: Step) -> Results:
    yield from view.after(step, lambda: step.service.prepare(step.request, step.options(request.ReadAndPrepareOptions)))
    view.say_what_is_left(step)


def _refreshed(step: Step) -> Results:
    yield from view.derive(step, rehash=True)
    now = step.service.status()
    if now.snapshot:
        step.reporter.say(f"The table {now.table} is at snapshot {now.snapshot}.")
    step.reporter.say(Advice("{} Next, launch {}.", now.summary, now.step) if now.step else now.summary)
