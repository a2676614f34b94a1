"""`staged_reads`."""

from dataclasses import asdict
from pathlib import Path
from urllib.parse import unquote

import dagster as dg

from fill_assets.assets import graph
from fill_assets.comments.record.profile import BUILT_IN, load_profile
from fill_assets.comments.stage.copies import staged_schema
from fill_assets.comments.stage.staging import READS, stage
from fill_assets.engine.verdict import CheckFailed
from resources.reporter import Reporter
from resources.workdir import WorkDir

_CHECKS = {
    "digest": "The file has the SHA-256 recorded beside it.",
    "agrees_with_parts": "Arrow and DuckDB each find the same copies in the file as in the parts.",
    "no_private_column": "The file has the key, the version and the profile's columns, and nothing else.",
}


class StageConfig(dg.Config):
    out: str | None = None
    profile: str | None = None


@dg.asset(
    deps=graph.after("read_parts"),
    partitions_def=graph.BY_PROFILE,
    metadata=graph.column_schema(staged_schema(BUILT_IN["all"])),
    check_specs=graph.check_specs("staged_reads", graph.BY_PROFILE, **_CHECKS),
)
@graph.reported
def staged_reads(
    context: dg.AssetExecutionContext,
    config: StageConfig,
    work: dg.ResourceParam[WorkDir],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    """One row per copy with only a profile's columns: all that a runner needs, and safe in a public bucket."""
    profile = load_profile(config.profile or unquote(context.partition_key), work.profiles)
    out = Path(config.out).expanduser() if config.out else work.staged(context.partition_key)
    try:
        staging, verdicts = stage(work, out, profile, reporter)
    except CheckFailed as error:
        if error.verdict.name in _CHECKS:
            yield graph.check_result("staged_reads", error.verdict)
        raise
    reporter.say(f"Staged {staging.rows:,} copies in {out / READS}, sha256 {staging.sha256}.")
    facts = {**asdict(staging), "columns": ", ".join(staging.columns), "path": dg.MetadataValue.path(out / READS)}
    yield dg.MaterializeResult(metadata=facts | graph.column_schema(staged_schema(profile)))
    yield from graph.results_then_refusal("staged_reads", verdicts)
