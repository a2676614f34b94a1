"""The one factory of the Dagster definitions, for the UI, the CLI and tests. The names in `__all__` are public."""

from collections.abc import Callable, Sequence
from typing import Any

import dagster as dg

from fill_assets.assets import graph
from fill_assets.assets.attributes import comment_attributes
from fill_assets.assets.prepare import comments_table, fill, fill_checks
from fill_assets.assets.read import manifest_chunks, read_parts
from fill_assets.assets.review import audit_batches, batch_audit
from fill_assets.assets.stage import staged_reads
from fill_assets.assets.write import batch_commits, settle_batches, undo_batch
from resources.archive import Archive
from resources.bucket import Bucket
from resources.catalog.client import Catalog
from resources.errors import as_fill_error
from resources.lock import Lock
from resources.reporter import Reporter
from resources.settings import Settings

__all__ = ["ASSETS", "Settings", "build_definitions", "build_resources"]

ASSETS: list[dg.AssetsDefinition | dg.AssetSpec] = [
    manifest_chunks,
    read_parts,
    staged_reads,
    comments_table,
    fill,
    fill_checks,
    batch_commits,
    batch_audit,
    comment_attributes,
]
"""Every asset and check, as `dagster.materialize` takes them."""


def build_resources(settings: Settings) -> dict[str, dg.ResourceDefinition]:
    """Each is resolved when a run starts. None has Dagster config, so no secret can reach a run's record."""

    def resource(make: Callable[[], Any], description: str) -> dg.ResourceDefinition:
        def resolve() -> Any:
            try:
                return make()
            except Exception as error:
                raise graph.Stopped(as_fill_error(error)) from None

        return dg.ResourceDefinition(resolve, description=description)

    return {
        "work": resource(settings.work, "The work directory (FILL_WORKDIR)."),
        "archive": resource(lambda: Archive.from_settings(settings), "The source archive (FILL_ARCHIVE)."),
        "catalog": resource(lambda: Catalog.from_settings(settings), "The Iceberg table (FILL_CATALOG, FILL_TABLE)."),
        "lock": resource(lambda: Lock(settings.work()), "The writers' lock (SPICY_REGS_CATALOG_LOCK)."),
        "bucket": resource(Bucket, "The data bucket (R2_ENDPOINT, R2_BUCKET_NAME)."),
        "reporter": resource(Reporter, "Results on stdout, progress on stderr."),
    }


def _jobs() -> dict[str, Any]:
    selections = {
        "plan": dg.AssetSelection.assets(manifest_chunks),
        "read": dg.AssetSelection.assets(read_parts),
        "stage": dg.AssetSelection.assets(staged_reads),
        "prepare": dg.AssetSelection.assets(fill),
        "attributes": dg.AssetSelection.assets(comment_attributes),
        "write": dg.AssetSelection.assets(batch_commits) - dg.AssetSelection.checks(batch_audit),
    }
    jobs: dict[str, Any] = {name: dg.define_asset_job(name, selection) for name, selection in selections.items()}
    for name, op in {"settle": settle_batches, "undo": undo_batch, "audit": audit_batches}.items():
        jobs[name] = dg.GraphDefinition(name, description=op.description, node_defs=[op]).to_job()
    return jobs


JOBS = _jobs()


def build_definitions(settings: Settings | None = None, sensors: Sequence[dg.SensorDefinition] = ()) -> dg.Definitions:
    """Steps run in the run's own process: they spread over the cores themselves."""
    return dg.Definitions(
        assets=ASSETS,
        jobs=JOBS.values(),
        sensors=sensors,
        resources=build_resources(settings or Settings()),
        executor=dg.in_process_executor,
    )
