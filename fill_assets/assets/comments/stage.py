"""`staged_reads`."""

from dataclasses import asdict
from pathlib import Path
from urllib.parse import unquote

import dagster as dg
import pyarrow.parquet as pq

from fill_assets.assets import config
from fill_assets.assets.graph import PROFILES, Graph
from fill_assets.assets.recorded import Recorded
from fill_assets.assets.step import (
    Checked,
    Made,
    Results,
    Step,
    checked_asset,
    checked_or_refused,
    column_schema,
    columns_of,
)
from fill_assets.comments.record.profile import BUILT_IN, load_profile
from fill_assets.comments.stage.copies import staged_schema
from fill_assets.comments.stage.staging import READS, Staging, check_staged, staged_in
from fill_assets.comments.steps import Steps
from fill_assets.engine.verdict import CheckFailed, Verdict
from fill_assets.request import StageOptions

STAGED = "staged_reads"
CHECKS = {
    "digest": "The file has the SHA-256 recorded beside it.",
    "agrees_with_parts": "Arrow and DuckDB each find the same copies in the file as in the parts.",
    "no_private_column": "The file has the key, the version and the profile's columns, and nothing else.",
}


def stage_asset(graph: Graph) -> dg.AssetsDefinition:
    about = "One row per copy with only a profile's columns: all that a runner needs, and safe in a public bucket."
    spec = graph.spec(STAGED, about, "archive", graph.by(PROFILES), columns_of(staged_schema(BUILT_IN["all"])))
    checks, schema = graph.checks(STAGED, graph.by(PROFILES), **CHECKS), config.schema_of(StageOptions)
    return checked_asset(graph, spec, _staged, _checked, check_specs=checks, config_schema=schema)


def _staged(step: Step) -> Results:
    partition = step.partitions[0]
    named = step.config.get("profile") or unquote(partition)
    profile = load_profile(named, step.work.profiles)
    out = Path(step.config["out"]).expanduser() if "out" in step.config else step.work.staged(partition)
    try:
        staging, verdicts = Steps(step.work, step.reporter, step.service.second_engine).stage(out, profile)
    except CheckFailed as error:
        if error.verdict.name in CHECKS:
            yield Checked(STAGED, partition, error.verdict)
        raise
    yield _staged_made(partition, staging, out / READS)
    yield from checked_or_refused(STAGED, partition, verdicts)


def _staged_made(partition: str, staging: Staging, path: Path) -> Made:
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


def derive(step: Step) -> Results:
    """A staged read has a record only once it has passed every check, so it is not read again."""
    recorded = Recorded(step, STAGED)
    found = "that it passed when the file was staged"
    for partition, staging in staged_in(step.work).items():
        path = step.work.staged(partition) / READS
        is_elsewhere = recorded.fact(partition, "path") not in (None, str(path))
        if not is_elsewhere and recorded.fact(partition, "sha256") != staging.sha256:
            yield _staged_made(partition, staging, path)
            for name in CHECKS:
                yield Checked(STAGED, partition, Verdict(name, True, "a checked file", found, ""))
