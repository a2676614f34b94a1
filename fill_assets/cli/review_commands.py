"""The commands that look at a fill, or clean up after one."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Option, Typer

from fill_assets import options
from fill_assets.cli import flags
from resources.reporter import Reporter
from resources.settings import Settings

app = Typer()


@app.command()
def status(
    workdir: flags.Workdir = None, as_json: Annotated[bool, Option("--json", help="Print it as JSON.")] = False
) -> None:
    """Say where the fill stands, and the next command to run."""
    from fill_assets.review.status import status

    found = status(Settings(workdir).work())
    Reporter().say(json.dumps(asdict(found), indent=2) if as_json else str(found))


@app.command()
def audit(workdir: flags.Workdir = None, catalog: flags.Catalog = None, table: flags.Table = None) -> None:
    """Prove from the table's history that each batch changed only its planned cells."""
    with flags.launcher(Settings(workdir, None, catalog, table)) as launch:
        launch.audit()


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
    from fill_assets.write.sweep import sweep
    from resources.catalog.client import Catalog

    settings = Settings(workdir, None, catalog, table)
    orphans = sweep(settings.work(), Catalog.from_settings(settings), older_than, delete)
    outcome = "deleted" if delete else "found" + "; pass --delete to remove them" * bool(orphans)
    Reporter().say(
        "\n".join([*orphans, f"{len(orphans):,} orphaned files of {sum(orphans.values()):,} bytes {outcome}."])
    )
