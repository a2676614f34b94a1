"""The jobs. Those that commit say so in their names: `write`, `undo`, and the two with `commit` in them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import dagster as dg

from fill_assets.advice import Advice
from fill_assets.assets import config, prepare, view, write
from fill_assets.assets.graph import Graph
from fill_assets.assets.step import Results, Step, run
from fill_assets.request import (
    AuditOptions,
    M,
    PreviewOptions,
    ReadAndPrepareOptions,
    ReconcileOptions,
    Request,
    RunOptions,
    UndoOptions,
)
from fill_assets.service import Service


@cache
def assets(graph: Graph) -> list[dg.AssetsDefinition | dg.AssetSpec]:
    makers: list[Callable[[Graph], dg.AssetsDefinition | dg.AssetSpec]] = []
    if graph.archive:
        from fill_assets.assets.comments import attributes, read, stage

        makers += [read.plan_asset, read.read_asset, stage.stage_asset, attributes.attributes_asset]
    makers += [prepare.table_spec, prepare.fill_asset, prepare.fill_checks, write.commits_asset]
    return [make(graph) for make in makers]


@cache
def jobs(graph: Graph) -> dict[str, Any]:
    def of_asset(job: str, asset: str, description: str) -> tuple[str, Any]:
        selection: dg.AssetSelection = dg.AssetSelection.assets(graph.key(asset)).required_multi_asset_neighbors()
        return job, dg.define_asset_job(graph.named(job), selection, description=description)

    def of_step(
        job: str, op: str, body: Callable[[Step], Results], schema: Any, description: str, commits: bool = False
    ) -> tuple[str, Any]:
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

    of_archive = [
        of_asset("plan", "manifest_chunks", "Cuts the manifest's comment keys into chunks."),
        of_asset("read", "read_parts", "Reads chunks from the archive."),
        of_asset("stage", "staged_reads", "Writes the one file that a runner needs of the read."),
        of_asset("attributes", "comment_attributes", "Writes comment_attributes.parquet."),
    ]
    of_fill = [
        of_step(
            "prepare_for_review",
            "prepare_fill",
            _for_review,
            config.TABLE | config.schema_of(Request, ReadAndPrepareOptions),
            "Step 1 of 2: reads the source, works out every change and stops. It commits nothing.",
        ),
        of_step(
            "commit_every_batch",
            "commit_batches",
            lambda step: view.after(step, lambda: write.write(step)),
            write.WRITE_CONFIG,
            "Step 2 of 2: builds, verifies, commits and audits every batch of the current prepare.",
            commits=True,
        ),
        of_step(
            "prepare_and_commit",
            "fill_table",
            _whole_fill,
            config.TABLE | config.schema_of(Request, RunOptions, audit=True),
            "Both steps with no review, preparing again if other writers overtake it.",
            commits=True,
        ),
        of_step(
            "preview",
            "preview_fill",
            _calling(Service.preview, PreviewOptions),
            config.schema_of(PreviewOptions),
            "Only to a branch, on which the current prepare can be queried. Main does not move.",
            commits=True,
        ),
        of_asset("prepare", view.FILL, "Works out the changes for one scope. It commits nothing."),
        of_asset("write", view.COMMITS, "COMMITS to the table: the chosen batches."),
        of_step(
            "undo",
            "undo_batch",
            _calling(Service.undo, UndoOptions),
            config.schema_of(UndoOptions),
            "Takes a fill back, or one batch.",
            commits=True,
        ),
        of_step(
            "audit",
            "audit_batches",
            _calling(Service.audit, AuditOptions),
            config.schema_of(AuditOptions),
            "Audits every batch that stands committed.",
        ),
        of_step(
            "settle",
            "settle_batches",
            _calling(Service.reconcile, ReconcileOptions),
            config.schema_of(ReconcileOptions),
            "Finds out what became of pending batches, and clears failures if asked to. It commits nothing.",
        ),
        of_step(
            "refresh",
            "refresh_view",
            _refreshed,
            {},
            "Brings what the UI shows up to date. It changes nothing.",
        ),
    ]
    return dict([*of_archive, *of_fill] if graph.archive else of_fill)


def _calling(command: Callable[[Service, M], Any], model: type[M]) -> Callable[[Step], Results]:
    return lambda step: view.after(step, lambda: command(step.service, step.options(model)))


def _whole_fill(step: Step) -> Results:
    return view.after(step, lambda: step.service.run(step.request, step.options(RunOptions)))


def _for_review(step: Step) -> Results:
    yield from view.after(step, lambda: step.service.prepare(step.request, step.options(ReadAndPrepareOptions)))
    view.say_what_is_left(step)


def _refreshed(step: Step) -> Results:
    yield from view.derive(step, rehash=True)
    now = step.service.status()
    if now.snapshot:
        step.reporter.say(f"The table {now.table} is at snapshot {now.snapshot}.")
    step.reporter.say(Advice("{} Next, launch {}.", now.summary, now.step) if now.step else now.summary)
