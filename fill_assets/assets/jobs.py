"""The jobs. Those that commit say so in their names: `write`, `undo`, and the two with `commit` in them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import dagster as dg

from fill_assets.advice import Advice
from fill_assets.app.stated import Stated
from fill_assets.assets import attributes, config, prepare, read, review, stage, view, write
from fill_assets.assets.graph import PROFILES, Graph
from fill_assets.assets.step import Results, Step, run
from fill_assets.comments import defaults
from fill_assets.comments.read.chunks import DamagedPart, chunks_of, shape_to_plan
from fill_assets.comments.record.profile import load_profile
from fill_assets.comments.review import status
from fill_assets.comments.source import require_comments
from fill_assets.comments.stage.staging import READS
from fill_assets.engine import filling
from fill_assets.state.spec import as_segment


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
            config.GATHER_AND_PREPARE,
            "Step 1 of 2: reads the source, works out every change and stops. It commits nothing.",
        ),
        of_step(
            "commit_every_batch",
            "commit_batches",
            write.written,
            config.WRITE_AND_AUDIT,
            "Step 2 of 2: builds, verifies, commits and audits every batch of the current prepare.",
            commits=True,
        ),
        of_step(
            "prepare_and_commit",
            "fill_table",
            _whole_fill,
            config.GATHER_AND_PREPARE | config.WRITE_AND_AUDIT,
            "Both steps with no review, preparing again if other writers overtake it.",
            commits=True,
        ),
        of_step(
            "preview",
            "preview_fill",
            write.previewed,
            config.PREVIEW,
            "Only to a branch, on which the current prepare can be queried. Main does not move.",
            commits=True,
        ),
        of_asset("prepare", view.FILL, "Works out the changes for one scope. It commits nothing."),
        of_asset("write", view.COMMITS, "COMMITS to the table: the chosen batches."),
        of_step("undo", "undo_batch", write.undone, config.UNDO, "Takes a fill back, or one batch.", commits=True),
        of_step("audit", "audit_batches", review.audited, config.AUDIT, "Audits every batch that stands committed."),
        of_step(
            "settle",
            "settle_batches",
            write.settled,
            config.WRITE,
            "Finds out what became of pending batches, and clears failures if asked to. It commits nothing.",
        ),
        of_step(
            "refresh", "refresh_view", _refreshed, {}, "Holds what the UI shows against the table. It changes nothing."
        ),
    ]
    return dict([*of_archive, *of_fill] if graph.archive else of_fill)


def _refreshed(step: Step) -> Results:
    state = step.catalog().load()
    now = status(step.work, state)
    step.reporter.say(Advice("{} Next, launch {}.", now.summary, now.step) if now.step else now.summary)
    yield from view.refresh(step, state)
    yield from prepare.checked_again(step, state)


def _gathered(step: Step) -> Results:
    """Plan, read and stage, if the values come from the archive and no staged read is named."""
    if Stated.of(step.config).is_archive and "reads" not in step.config:
        shape = step.config["shape"] = step.config.get("shape") or shape_to_plan(step.work)
        yield from read.planned(step, shape)
        chunks = [chunk.name for chunk in chunks_of(step.work, shape)]
        step.graph.add_partitions(step.instance, PROFILES, [_profile_key(step)])
        yield from read.read(step, chunks)
        try:
            yield from stage.staged(step, _profile_key(step))
        except DamagedPart as error:
            step.reporter.say(error.advice)
            yield from read.read(step, chunks)
            yield from stage.staged(step, _profile_key(step))


def _profile_key(step: Step) -> str:
    return as_segment(load_profile(step.config.get("profile", defaults.PROFILE), step.work.profiles).name)


def _prepared(step: Step) -> Results:
    stated = Stated.of(step.config)
    if stated.is_archive and "reads" not in step.config:
        stated = stated.but(reads=str(step.work.staged(_profile_key(step)) / READS))
    yield from prepare.prepared(step, stated)
    yield from prepare.checked(step)


def _require_a_source(step: Step) -> None:
    """With none given, the source is the archive, which takes hours to read and fits only one table."""
    if (stated := Stated.of(step.config)).is_archive:
        require_comments(step.catalog_to_prepare(stated).load())


def _for_review(step: Step) -> Results:
    _require_a_source(step)
    yield from _gathered(step)
    yield from _prepared(step)
    view.say_what_is_left(step)


def _whole_fill(step: Step) -> Results:
    """The lock is asked for first, so that its absence does not show only after a read of hours."""
    stated = Stated.of(step.config)
    catalog = step.catalog_to_prepare(stated)
    _require_a_source(step)
    if not step.config["build_only"]:
        step.policy(catalog).require_lock(stated.is_archive)
    if step.config["clear_failure"]:
        filling.settle(step.work, catalog, step.reporter, write.options_of(step).clear)
        step.config |= {"clear_failure": False}
    yield from _gathered(step)
    for attempt in filling.attempts(step.reporter.say):
        with attempt:
            yield from _prepared(step)
            yield from write.written(step)
