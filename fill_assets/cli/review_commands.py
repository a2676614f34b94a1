"""The commands that look at a fill, or clean up after one."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option, Typer

from fill_assets.cli import flags
from fill_assets.engine import options
from resources.errors import Refused
from resources.reporter import Reporter
from resources.settings import Settings

app = Typer()


@app.command()
def status(
    workdir: flags.Workdir = None, as_json: Annotated[bool, Option("--json", help="Print it as JSON.")] = False
) -> None:
    """Say where the fill stands, and the next command to run."""
    from fill_assets.engine.journal.journal import all_batches
    from fill_assets.engine.review.status import status

    settings, state = Settings(workdir), None
    if any(batch.commit for _, batch in all_batches(settings.work())):
        from resources.catalog.client import Catalog

        state = Catalog.from_settings(settings).load()
    found = status(settings.work(), state)
    Reporter().say(json.dumps(asdict(found), indent=2) if as_json else str(found))


@app.command()
def audit(
    workdir: flags.Workdir = None,
    prepare: Annotated[str | None, Option(metavar="ID", help="Audit only this prepare.")] = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Prove from the table's history that each batch changed only its planned cells."""
    with flags.launcher(Settings(workdir, None, catalog, table)) as launch:
        launch.audit(prepare)


@app.command()
def sweep(
    workdir: flags.Workdir = None,
    older_than: Annotated[
        float, Option(min=0, max=36500, metavar="DAYS", help="Spare newer files.")
    ] = options.SWEEP_DAYS,
    delete: Annotated[bool, Option("--delete", help="Delete them.")] = False,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """List, or delete, the files that a crash orphaned."""
    from fill_assets.engine.write.sweep import sweep
    from resources.catalog.client import Catalog

    settings = Settings(workdir, None, catalog, table)
    orphans = sweep(settings.work(), Catalog.from_settings(settings), older_than, delete)
    outcome = "deleted" if delete else "found" + "; pass --delete to remove them" * bool(orphans)
    Reporter().say(
        "\n".join([*orphans, f"{len(orphans):,} orphaned files of {sum(orphans.values()):,} bytes {outcome}."])
    )


@app.command()
def report(workdir: flags.Workdir = None, catalog: flags.Catalog = None, table: flags.Table = None) -> None:
    """Write W/report.html: the fill, for a person to review."""
    from fill_assets.engine.review.report import write_report
    from resources.catalog.client import Catalog

    settings = Settings(workdir, None, catalog, table)
    Reporter().say(f"Wrote {write_report(settings.work(), Catalog.from_settings(settings).load())}")


@app.command()
def doctor(
    workdir: flags.Workdir = None,
    profile: flags.Profile = options.PROFILE,
    archive: flags.Archive = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Check all that a real run needs, changing nothing."""
    from fill_assets.cli.doctor import examine
    from fill_assets.comments.record.profile import load_profile

    settings, to_fix = Settings(workdir, archive, catalog, table), []
    for finding in examine(settings, load_profile(profile, settings.work().profiles)):
        Reporter().say(f"{'ok' if finding.sound else 'FIX':4}{finding.subject:14}{finding.detail}")
        to_fix += [] if finding.sound else [finding.subject]
    if to_fix:
        raise Refused(f"To fix before a real run: {', '.join(to_fix)}.")


@app.command()
def ui(
    workdir: flags.Workdir = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 3000,
    archive: flags.Archive = None,
    catalog: flags.Catalog = None,
    table: flags.Table = None,
) -> None:
    """Open the Dagster UI on a work directory, with the CLI's runs in its history."""
    from fill_assets.cli.ui import open_ui

    open_ui(Settings(workdir, archive, catalog, table), port)
