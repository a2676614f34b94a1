"""The commands that read the regulations.gov archive, or reach the data bucket, GitHub and Cloudflare."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from fill_assets.cli.flags import InWorkdir, OfArchive, Workdir, job
from fill_assets.errors import UsageError
from fill_assets.reporter import Reporter, printable
from fill_assets.request import AttributesOptions, Options, PlanOptions, ReadOptions, StageOptions, option
from fill_assets.settings import HOLDER_VARIABLE, Settings

app = Typer()


class LockAction(StrEnum):
    acquire = "acquire"
    release = "release"
    show = "show"


class OfShape(Options):
    shape: str | None = option(None, "The record shape. Default: the chosen one, or s3.")


job(app, "plan", [OfShape, InWorkdir, PlanOptions, OfArchive], "Cut the manifest's comment keys into chunks.")
job(app, "read", [InWorkdir, ReadOptions, OfArchive], "Read every planned chunk that has no part yet.")
job(app, "stage", [InWorkdir, StageOptions], "Write the one file that a runner needs of the read.")
job(app, "attributes", [InWorkdir, AttributesOptions, OfArchive], "Write W/comment_attributes.parquet from the parts.")


@app.command()
def upload_staged(out: Annotated[str, Option(metavar="D", help="The folder that `stage` wrote.")]) -> None:
    """Put a staged read in the data bucket, and read it back."""
    from fill_assets.assets.resources import data_bucket
    from fill_assets.comments.stage.transfer import upload_staged

    staged = upload_staged(data_bucket(), Path(out).expanduser())
    Reporter().say(f"staging_key: {staged.key}\nreads_sha256: {staged.sha256}")


@app.command()
def fetch(
    key: Annotated[str, Option(metavar="K", help="The staged read's key in the data bucket.")],
    sha256: Annotated[str, Option(metavar="H", help="The digest that it must have.")],
    workdir: Workdir = None,
) -> None:
    """Download a staged read to W/reads.parquet."""
    from fill_assets.assets.resources import data_bucket
    from fill_assets.comments.stage.transfer import fetch

    Reporter().say(f"Fetched {fetch(data_bucket(), Settings(workdir).work(), key, sha256)}")


@app.command()
def journals(
    prefix: Annotated[str, Option(metavar="P", help="The staging prefix.")],
    workdir: Workdir = None,
    push: Annotated[bool, Option("--push", help="Push instead of pulling.")] = False,
) -> None:
    """Pull every journal and pre-image from the data bucket, or push them."""
    from fill_assets.assets.resources import data_bucket
    from fill_assets.comments.stage.transfer import prefix_of
    from fill_assets.state import journal_sync

    sync = journal_sync.push if push else journal_sync.pull
    grown = sync(data_bucket(), Settings(workdir).work(), prefix_of(prefix))
    Reporter().say(f"{'Pushed' if push else 'Pulled'} {grown} journals with new lines.")


@app.command()
def lock(
    action: LockAction,
    workdir: Workdir = None,
    table: Annotated[str | None, Option(help="As namespace.name. Default: FILL_TABLE.")] = None,
) -> None:
    """Keep the other writers out while a workstation writes. Only the `export` line goes to stdout."""
    from resources import workstation

    def say(text: str) -> None:
        print(printable(text), file=sys.stderr)

    settings = Settings(workdir, table=table)
    if settings.work().sandbox():
        say("A sandbox needs no lock.")
    elif action is LockAction.acquire:
        print(f"export {HOLDER_VARIABLE}={workstation.acquire(settings.work(), settings.table_name(), say).holder}")
    elif action is LockAction.release:
        workstation.release(settings.work(), say)
    else:
        Reporter().say(str(workstation.show(settings.work()) or "This work directory holds no lock."))


@app.command(hidden=True)
def runner(step: str) -> None:
    """Internal: one step of the GitHub workflow."""
    from fill_assets.cli.runner_steps import STEPS

    if step not in STEPS:
        raise UsageError(f"There is no step {step!r}. Use one of {', '.join(STEPS)}.")
    STEPS[step]()
