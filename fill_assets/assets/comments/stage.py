"""`staged_reads`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import dagster as dg
import pyarrow.parquet as pq

from fill_assets.assets import config
from fill_assets.assets.graph import PROFILES, Graph
from fill_assets.assets.step import (
    Checked,
    Made,
    Results,
    Step,
    checked_or_refused,
    column_schema,
    columns_of,
    made_or_checked,
)
from fill_assets.comments.record.profile import BUILT_IN, load_profile
from fill_assets.comments.stage.copies import staged_schema
from fill_assets.comments.stage.staging import READS, Staging, check_staged
from fill_assets.comments.steps import Steps
from fill_assets.engine.verdict import CheckFailed
from fill_assets.request import StageOptions

STAGED = "staged_reads"
CHECKS = {
    "digest": "The file has the SHA-256 recorded beside it.",
    "agrees_with_parts": "Arrow and DuckDB each find the same copies in the file as in the parts.",
    "no_private_column": "The file has the key, the version and the profile's columns, and nothing else.",
}


def stage_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "One row per copy with only a profile's columns: all that a runner needs, and safe in a public bucket."

    @dg.multi_asset(
        name=graph.named(STAGED),
        specs=[graph.spec(STAGED, about, "archive", graph.by(PROFILES), columns_of(staged_schema(BUILT_IN["all"])))],
        check_specs=graph.checks(STAGED, graph.by(PROFILES), **CHECKS),
        config_schema=config.schema_of(StageOptions),
        required_resource_keys=graph.resources,
        can_subset=True,
    )
    def asset(context: dg.AssetExecutionContext) -> Any:
        yield from made_or_checked(graph, context, lambda step: staged(step, step.partitions[0]), _checked)

    return asset


def staged(step: Step, partition: str) -> Results:
    named = step.config.get("profile") or unquote(partition)
    profile = load_profile(named, step.work.profiles)
    out = Path(step.config["out"]).expanduser() if "out" in step.config else step.work.staged(partition)
    try:
        staging, verdicts = Steps(step.work, step.reporter, step.service.second_engine).stage(out, profile)
    except CheckFailed as error:
        if error.verdict.name in CHECKS:
            yield Checked(STAGED, partition, error.verdict)
        raise
    yield staged_made(partition, staging, out / READS)
    yield from checked_or_refused(STAGED, partition, verdicts)


def staged_made(partition: str, staging: Staging, path: Path) -> Made:
    facts = asdict(staging) | {"columns": ", ".join(staging.columns), "path": dg.MetadataValue.path(path.resolve())}
    return Made(STAGED, partition, facts | column_schema(pq.read_schema(path)), version=staging.sha256)


def _checked(step: Step) -> Results:
    key = step.graph.key(STAGED)
    for partition in step.partitions or sorted(step.instance.get_materialized_partitions(key)):
        for record in step.instance.fetch_materializations(dg.AssetRecordsFilter(key, [partition]), 1).records:
            assert record.asset_materialization is not None
            path = Path(str(record.asset_materialization.metadata["path"].value))
            verdicts = check_staged(step.work, path, step.reporter, step.service.second_engine)
            yield from (Checked(STAGED, partition, verdict) for verdict in verdicts)
