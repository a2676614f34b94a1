"""`comment_attributes`."""

from pathlib import Path
from typing import Any

import dagster as dg

from fill_assets.assets import graph
from fill_assets.comments.attributes.exclusions import load_exclusions
from fill_assets.comments.attributes.row import SCHEMA
from fill_assets.comments.attributes.table import write_attributes
from fill_assets.engine.sections import SAMPLE_ROWS, Section
from fill_assets.engine.verdict import CheckFailed
from resources.archive import Archive
from resources.reporter import Reporter
from resources.workdir import WorkDir

ASSET = "comment_attributes"


class AttributesConfig(dg.Config):
    exclusions: str | None = None


@dg.asset(
    deps=graph.after("read_parts"),
    partitions_def=graph.BY_SHAPE,
    metadata=graph.column_schema(SCHEMA),
    check_specs=graph.check_specs(
        ASSET,
        graph.BY_SHAPE,
        one_row_per_comment="Each comment that is neither excluded nor refused has exactly one row.",
        no_refusals="No comment was left out for an attribute of the wrong type.",
    ),
)
@graph.reported
def comment_attributes(
    context: dg.AssetExecutionContext,
    config: AttributesConfig,
    work: dg.ResourceParam[WorkDir],
    archive: dg.ResourceParam[Archive],
    reporter: dg.ResourceParam[Reporter],
) -> graph.Events:
    """One row per comment with the attributes that the table has no column for, from its newest copy."""
    reviewed = load_exclusions(Path(config.exclusions).expanduser() if config.exclusions else None)
    try:
        written = write_attributes(work, archive, context.partition_key, reviewed, reporter)
    except CheckFailed as error:
        yield graph.check_result(ASSET, error.verdict)
        raise
    one_each, no_refusals = written.verdicts
    reporter.say(f"Wrote {written.rows:,} comments to {written.path}; {written.excluded} excluded.")
    reporter.say(str(no_refusals))
    facts: dict[str, Any] = {
        "dagster/row_count": written.rows,
        "excluded": written.excluded,
        "path": dg.MetadataValue.path(written.path),
    }
    yield dg.MaterializeResult(
        metadata=facts | graph.as_metadata([Section.of("Refusals", map(vars, written.refused[:SAMPLE_ROWS]))])
    )
    yield graph.check_result(ASSET, one_each)
    yield graph.check_result(ASSET, no_refusals, dg.AssetCheckSeverity.WARN)
