"""The commands of a fill, from plan to undo."""

from typing import Annotated

from typer import Option, Typer

from fill_assets.cli import flags
from fill_assets.comments import defaults
from fill_assets.comments.record.shapes import CURRENT_SHAPE
from fill_assets.engine import options
from fill_assets.lake.settings import Settings

app = Typer()


@app.command()
def run(
    workdir: flags.Workdir = None,
    table: flags.Table = None,
    catalog: flags.Catalog = None,
    values: flags.From = None,
    expressions: flags.Set = None,
    null: flags.Null = None,
    encoding: flags.Encoding = None,
    key: flags.Key = None,
    version: flags.Version = None,
    columns: flags.Columns = None,
    overwrite: flags.Overwrite = None,
    where: flags.Where = None,
    again: flags.Again = False,
    batch_bytes: flags.BatchBytes = options.BATCH_BYTES,
    accept_drift: flags.AcceptDrift = False,
    mode: flags.Mode = None,
    manifest: flags.Manifest = None,
    shape: flags.Shape = CURRENT_SHAPE,
    profile: flags.Profile = None,
    docket: flags.Docket = None,
    agency: flags.Agency = None,
    archive: flags.Archive = None,
) -> None:
    """Prepare and write. With neither --from nor --set, first plan, read and stage the archive."""
    with flags.launcher(Settings(workdir, archive, catalog, table)) as launch:
        launch.run(
            **flags.source(values, expressions),
            null=null,
            encoding=encoding,
            key=key,
            version=version,
            columns=columns,
            overwrite=overwrite,
            where=where,
            again=again,
            batch_bytes=batch_bytes,
            accept_drift=accept_drift,
            mode=mode,
            manifest=manifest,
            shape=shape,
            profile=profile,
            docket=docket,
            agency=agency,
        )


@app.command()
def plan(
    workdir: flags.Workdir = None,
    manifest: flags.Manifest = None,
    shape: flags.Shape = CURRENT_SHAPE,
    docket: flags.Docket = None,
    agency: flags.Agency = None,
    archive: flags.Archive = None,
) -> None:
    """Cut the manifest's comment keys into chunks."""
    with flags.launcher(Settings(workdir, archive)) as launch:
        launch.plan(shape, manifest=manifest, docket=docket, agency=agency)


@app.command()
def read(
    workdir: flags.Workdir = None,
    shard: Annotated[int, Option(help="Read only this shard, from 0.")] = 0,
    shards: Annotated[int, Option(min=1, help="How many shards share the chunks.")] = 1,
    max_rss_mb: Annotated[int, Option(min=0, help="Stop when a process holds more memory.")] = defaults.MAX_RSS_MB,
    min_free_gb: Annotated[float, Option(min=0, help="Stop when the disk has less free.")] = options.MIN_FREE_GB,
    scheduler: flags.Scheduler = None,
    archive: flags.Archive = None,
) -> None:
    """Read every planned chunk that has no part yet."""
    with flags.launcher(Settings(workdir, archive)) as launch:
        launch.read(shard, shards, max_rss_mb=max_rss_mb, min_free_gb=min_free_gb, scheduler=scheduler)


@app.command()
def stage(
    out: Annotated[str, Option(metavar="D", help="The folder for reads.parquet.")],
    workdir: flags.Workdir = None,
    profile: flags.Profile = None,
) -> None:
    """Write the one file that a runner needs of the read."""
    with flags.launcher(Settings(workdir)) as launch:
        launch.stage(out, profile or defaults.PROFILE)


@app.command()
def prepare(
    workdir: flags.Workdir = None,
    table: flags.Table = None,
    catalog: flags.Catalog = None,
    values: flags.From = None,
    expressions: flags.Set = None,
    null: flags.Null = None,
    encoding: flags.Encoding = None,
    key: flags.Key = None,
    version: flags.Version = None,
    columns: flags.Columns = None,
    overwrite: flags.Overwrite = None,
    where: flags.Where = None,
    again: flags.Again = False,
    reads: Annotated[str | None, Option(metavar="F", help="A staged read of the archive. Default: the parts.")] = None,
    profile: flags.Profile = None,
    docket: flags.Docket = None,
    agency: flags.Agency = None,
) -> None:
    """Work out which cells to fill. The table is only read."""
    with flags.launcher(Settings(workdir, None, catalog, table)) as launch:
        launch.prepare(
            **flags.source(values, expressions),
            null=null,
            encoding=encoding,
            key=key,
            version=version,
            columns=columns,
            overwrite=overwrite,
            where=where,
            again=again,
            reads=reads,
            profile=profile,
            docket=docket,
            agency=agency,
        )


@app.command()
def write(
    workdir: flags.Workdir = None,
    batch_bytes: flags.BatchBytes = options.BATCH_BYTES,
    accept_drift: flags.AcceptDrift = False,
    mode: flags.Mode = None,
    by_file: Annotated[bool, Option(help="With --no-by-file the whole fill is one batch.")] = True,
    clear_failure: Annotated[bool, Option("--clear-failure", help="Close failed batches, and go on.")] = False,
    batch: Annotated[int | None, Option(min=0, help="With --clear-failure: the one batch to close.")] = None,
    prepare: Annotated[str | None, Option(metavar="ID", help="That batch's prepare, if several have it.")] = None,
    build_only: Annotated[bool, Option("--build-only", help="Build and verify, with no lock and no commit.")] = False,
    strict: Annotated[bool, Option("--strict", help="Stop at any other writer's commit.")] = False,
    max_batches: Annotated[int | None, Option(min=1, help="Stop after this many batches.")] = None,
    writers: Annotated[int, Option(min=1, help="The most files written at once.")] = options.WRITERS,
    scheduler: flags.Scheduler = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Apply the prepare, one verified commit per batch."""
    with flags.launcher(Settings(workdir, None, catalog, table)) as launch:
        launch.write(
            batch_bytes=batch_bytes,
            by_file=by_file,
            clear_failure=clear_failure,
            build_only=build_only,
            strict=strict,
            max_batches=max_batches,
            writers=writers,
            scheduler=scheduler,
            accept_drift=accept_drift,
            mode=mode,
            batch=batch,
            prepare=prepare,
        )


@app.command()
def undo(
    batch: Annotated[int, Option(min=0, help="The batch to restore.")],
    expected_snapshot: Annotated[int, Option(help="The snapshot that the table must be at.")],
    workdir: flags.Workdir = None,
    prepare: Annotated[str | None, Option(metavar="ID", help="The batch's prepare, if several have it.")] = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
    skip_changed: Annotated[
        bool, Option("--skip-changed", help="Undo the rows that are known and unchanged, and list the others.")
    ] = False,
    mode: flags.Mode = None,
) -> None:
    """Restore one batch's rows, as a new commit."""
    with flags.launcher(Settings(workdir, None, catalog, table)) as launch:
        launch.undo(batch, expected_snapshot, prepare, skip_changed=skip_changed, mode=mode)


@app.command()
def attributes(
    workdir: flags.Workdir = None,
    exclusions: Annotated[str | None, Option(metavar="F", help="Reviewed exclusions. Default: the ETL's two.")] = None,
    archive: flags.Archive = None,
) -> None:
    """Write W/comment_attributes.parquet from the parts."""
    with flags.launcher(Settings(workdir, archive)) as launch:
        launch.attributes(exclusions)
