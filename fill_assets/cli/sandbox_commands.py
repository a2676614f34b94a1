"""`demo` and `sandbox`."""

import shlex
import tempfile
from typing import Annotated

from typer import Option, Typer

from fill_assets.cli import flags
from fill_assets.comments.record.columns import FILL_COLUMNS
from fill_assets.comments.record.scope import Scope
from fill_assets.comments.record.shapes import CURRENT_SHAPE
from fill_assets.engine import options
from resources.errors import UsageError
from resources.reporter import Reporter
from resources.settings import Settings

app = Typer()

RealObjects = Annotated[str | None, Option(metavar="DIR", help="Build from the objects under DIR/raw-data/.")]


@app.command()
def demo(
    workdir: Annotated[str | None, Option(metavar="W", help="Default: a new temporary folder.")] = None,
    archive: RealObjects = None,
) -> None:
    """Build a sandbox, fill it, and show the NULLs before and after."""
    from fill_assets.engine.review.coverage import nulls
    from fill_assets.engine.sections import Section, as_text
    from resources.catalog.client import Catalog

    settings = Settings(workdir or tempfile.mkdtemp(prefix="fill-demo-"))
    if archive or not settings.work().sandbox():
        sandbox(str(settings.workdir), archive)
    catalog = Catalog.from_settings(settings)
    before = nulls(catalog.load(), FILL_COLUMNS)
    with flags.launcher(settings) as launch:
        launch.run(None, CURRENT_SHAPE, options.PROFILE, Scope())
    after = nulls(catalog.load(), FILL_COLUMNS)
    rows = ({"column": name, "before": before[name], "after": after[name]} for name in FILL_COLUMNS)
    Reporter().say(as_text([Section.of("NULLs per column", rows)]))
    Reporter().say(f"To look around: fill-comment-fields ui --workdir {shlex.quote(str(settings.work().root))}")


@app.command()
def sandbox(
    workdir: flags.Workdir = None,
    archive: RealObjects = None,
    comments: Annotated[
        int | None, Option(min=1, help=f"Invent this many. Default: {options.SANDBOX_COMMENTS}.")
    ] = None,
) -> None:
    """Build a manifest and a local table as an older ETL would have left it."""
    from fill_assets.comments.sandbox.sandbox import build_sandbox
    from resources.archive import Archive

    if archive and comments:
        raise UsageError("Both --archive and --comments are given. Give one.")
    settings = Settings(workdir, archive)
    source = Archive.from_settings(settings) if archive else None
    state = build_sandbox(settings.work(), source, comments or options.SANDBOX_COMMENTS).load()
    Reporter().say(
        f"Built a sandbox in {settings.work().root}: {state.row_count:,} rows in {len(state.data_files)} files."
    )
