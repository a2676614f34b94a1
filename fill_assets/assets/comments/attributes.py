"""`comment_attributes`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from fill_assets.assets import config
from fill_assets.assets.graph import BY_SHAPE, Graph
from fill_assets.assets.step import Checked, Made, Results, Step, as_metadata, columns_of, made_or_checked
from fill_assets.comments.attributes.exclusions import load_exclusions
from fill_assets.comments.attributes.row import SCHEMA
from fill_assets.comments.attributes.table import check_attributes, write_attributes
from fill_assets.comments.read.chunks import require_shape
from fill_assets.engine.sections import SAMPLE_ROWS, Section
from fill_assets.engine.verdict import CheckFailed
from fill_assets.errors import Refused
from fill_assets.reporter import counted
from fill_assets.request import AttributesOptions

ATTRIBUTES = "comment_attributes"


def attributes_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "One row per comment with the attributes that the table has no column for, from its newest copy."

    @dg.multi_asset(
        name=graph.named(ATTRIBUTES),
        specs=[graph.spec(ATTRIBUTES, about, "archive", BY_SHAPE, columns_of(SCHEMA))],
        check_specs=graph.checks(
            ATTRIBUTES,
            BY_SHAPE,
            one_row_per_comment="Each comment that is neither excluded nor refused has exactly one row.",
            no_refusals="No comment was left out for an attribute of the wrong type.",
        ),
        config_schema=config.schema_of(AttributesOptions),
        required_resource_keys=graph.resources,
        can_subset=True,
    )
    def asset(context: dg.AssetExecutionContext) -> Any:
        yield from made_or_checked(graph, context, _attributes, lambda step: checked(step, step.partitions))

    return asset


def checked(step: Step, shapes: Sequence[str]) -> Results:
    """Every shape is written to the same file, so only the latest can be checked."""
    for record in step.instance.fetch_materializations(step.graph.key(ATTRIBUTES), 1).records:
        if (made := record.asset_materialization) and (not shapes or made.partition in shapes):
            one_each, no_refusals = check_attributes(step.work, int(str(made.metadata["dagster/row_count"].value)))
            yield Checked(ATTRIBUTES, made.partition, one_each)
            yield Checked(ATTRIBUTES, made.partition, no_refusals, dg.AssetCheckSeverity.WARN)


def _attributes(step: Step) -> Results:
    shape = step.partitions[0]
    if shape != (chosen := require_shape(step.work)):
        raise Refused(f"The chosen record shape is {chosen}, and all shapes share one file. Materialize {chosen}.")
    reviewed = load_exclusions(Path(step.config["exclusions"]).expanduser() if "exclusions" in step.config else None)
    try:
        written = write_attributes(step.work, step.archive, shape, reviewed, step.reporter)
    except CheckFailed as error:
        yield Checked(ATTRIBUTES, shape, error.verdict)
        raise
    one_each, no_refusals = written.verdicts
    step.reporter.say(f"Wrote {counted(written.rows, 'comment')} to {written.path}; {written.excluded} excluded.")
    step.reporter.say(str(no_refusals))
    facts = {
        "dagster/row_count": written.rows,
        "excluded": written.excluded,
        "path": dg.MetadataValue.path(written.path),
    }
    yield Made(
        ATTRIBUTES, shape, facts | as_metadata([Section.of("Refusals", map(vars, written.refused[:SAMPLE_ROWS]))])
    )
    yield Checked(ATTRIBUTES, shape, one_each)
    yield Checked(ATTRIBUTES, shape, no_refusals, dg.AssetCheckSeverity.WARN)
