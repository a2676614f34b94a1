"""The jobs. Those that commit say so in their names: `write`, `undo`, and the two with `commit` in them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import dagster as dg

from fill_assets.advice import Advice
from fill_assets.assets import attributes, config, prepare, read, review, stage, view, write
from fill_assets.assets.graph import Graph
from fill_assets.assets.step import Results, Step, run
from fill_assets.request import (
    AuditOptions,
    PreviewOptions,
    RepairOptions,
    Request,
    ReviewOptions,
    RunOptions,
    UndoOptions,
    WriteOptions,
)


@cache
def assets(graph: Graph) -> list[dg.AssetsDefinition | dg.AssetSpec]:
    of_archive = (
        (read.plan_asset, read.read_asset, stage.stage_asset, attributes.attributes_asset) if graph.archive else ()
    )
    of_fill = (prepare.table_spec, prepare.fill_asset, prepare.fill_checks, write.commits_asset, review.audit_check)
    return [make(graph) for make in (*of_archive, *of_fill)]


@cache
def jobs(graph: Graph) -> dict[str, Any]:
    def of_asset(job: str, asset: str, description: str) -> tuple[str, Any]:
        selection: dg.AssetSelection = dg.AssetSelection.assets(graph.key(asset)).required_multi_asset_neighbors()
        if asset == view.COMMITS:
            selection -= dg.AssetSelection.checks(dg.AssetCheckKey(graph.key(asset), "audit"))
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
        of_asset("plan", read.PLAN, "Cuts the manifest's comment keys into chunks."),
        of_asset("read", read.PARTS, "Reads chunks from the archive."),
        of_asset("stage", stage.STAGED, "Writes the one file that a runner needs of the read."),
        of_asset("attributes", attributes.ATTRIBUTES, "Writes comment_attributes.parquet."),
    ]
    of_fill = [
        of_step(
            "prepare_for_review",
            "prepare_fill",
            _for_review,
            config.TABLE | config.schema_of(Request, ReviewOptions),
            "Step 1 of 2: reads the source, works out every change and stops. It commits nothing.",
        ),
        of_step(
            "commit_every_batch",
            "commit_batches",
            write.written,
            config.schema_of(WriteOptions, audit=True) | write.STAGING_PREFIX,
            "Step 2 of 2: builds, verifies, commits and audits every batch of the current prepare.",
            commits=True,
        ),
        of_step(
            "prepare_and_commit",
            "fill_table",
            write.whole_fill,
            config.TABLE | config.schema_of(Request, RunOptions, audit=True),
            "Both steps with no review, preparing again if other writers overtake it.",
            commits=True,
        ),
        of_step(
            "preview",
            "preview_fill",
            write.previewed,
            config.schema_of(PreviewOptions),
            "Only to a branch, on which the current prepare can be queried. Main does not move.",
            commits=True,
        ),
        of_asset("prepare", view.FILL, "Works out the changes for one scope. It commits nothing."),
        of_asset("write", view.COMMITS, "COMMITS to the table: the chosen batches."),
        of_step(
            "undo",
            "undo_batch",
            write.undone,
            config.schema_of(UndoOptions),
            "Takes a fill back, or one batch.",
            commits=True,
        ),
        of_step(
            "audit",
            "audit_batches",
            write.audited,
            config.schema_of(AuditOptions),
            "Audits every batch that stands committed.",
        ),
        of_step(
            "settle",
            "settle_batches",
            write.settled,
            config.schema_of(RepairOptions),
            "Finds out what became of pending batches, and clears failures if asked to. It commits nothing.",
        ),
        of_step(
            "refresh", "refresh_view", _refreshed, {}, "Holds what the UI shows against the table. It changes nothing."
        ),
    ]
    return dict([*of_archive, *of_fill] if graph.archive else of_fill)


def _refreshed(step: Step) -> Results:
    state = step.service.table()
    now = step.service.status()
    step.reporter.say(Advice("{} Next, launch {}.", now.summary, now.step) if now.step else now.summary)
    yield from view.refresh(step, state)
    yield from prepare.checked_again(step, state)


def _for_review(step: Step) -> Results:
    if step.service.prepare(step.request, step.options(ReviewOptions)).counts:
        yield from prepare.recorded(step)
        yield from prepare.checked(step)
        view.say_what_is_left(step)
