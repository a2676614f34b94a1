"""`comment_attributes`."""

from collections.abc import Sequence
from pathlib import Path

import dagster as dg
import pyarrow.parquet as pq

from fill_assets.assets import config
from fill_assets.assets.graph import BY_SHAPE, Graph
from fill_assets.assets.recorded import Recorded
from fill_assets.assets.step import Checked, Made, Results, Step, as_metadata, checked_asset, columns_of
from fill_assets.comments.attributes.exclusions import load_exclusions
from fill_assets.comments.attributes.row import SCHEMA
from fill_assets.comments.attributes.table import FILE, check_attributes, write_attributes
from fill_assets.comments.read.chunks import planned_shapes, require_shape
from fill_assets.engine.sections import SAMPLE_ROWS, Section
from fill_assets.engine.verdict import CheckFailed
from fill_assets.errors import Refused
from fill_assets.reporter import counted
from fill_assets.request import AttributesOptions

ATTRIBUTES = "comment_attributes"


def attributes_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "One row per comment with the attributes that the table has no column for, from its newest copy."
    spec = graph.spec(ATTRIBUTES, about, "archive", BY_SHAPE, columns_of(SCHEMA))
    checks = graph.checks(
        ATTRIBUTES,
        BY_SHAPE,
        one_row_per_comment="Each comment that is neither excluded nor refused has exactly one row.",
        no_refusals="No comment was left out for an attribute of the wrong type.",
    )
    schema = config.schema_of(AttributesOptions)
    return checked_asset(graph, spec, _attributes, _checked, check_specs=checks, config_schema=schema)


def _checked(step: Step, shapes: Sequence[str] = ()) -> Results:
    """Every shape is written to the same file, so only the latest can be checked."""
    shapes = shapes or step.partitions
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
    sample = Section.of("Refusals", map(vars, written.refused[:SAMPLE_ROWS]))
    yield Made(ATTRIBUTES, shape, facts | as_metadata([sample]))
    yield Checked(ATTRIBUTES, shape, one_each)
    yield Checked(ATTRIBUTES, shape, no_refusals, dg.AssetCheckSeverity.WARN)


def derive(step: Step) -> Results:
    """The file does not name its shape, so it can be placed only if one shape is planned."""
    path, shapes = step.work.root / FILE, planned_shapes(step.work)
    if path.exists() and len(shapes) == 1 and not Recorded(step, ATTRIBUTES).materialized:
        yield Made(ATTRIBUTES, shapes[0], {"dagster/row_count": pq.read_metadata(path).num_rows})
        yield from _checked(step, shapes)
