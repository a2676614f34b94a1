"""`demo` and `sandbox`."""

import io
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from enum import StrEnum
from typing import Annotated, Any

from typer import Option, Typer

from fill_assets.cli import flags
from fill_assets.errors import UsageError, importing_the_site
from fill_assets.reporter import Reporter
from fill_assets.settings import Settings
from fill_assets.storage.files import write_bytes

app = Typer()
_SANDBOX_COMMENTS = 3_000

RealObjects = Annotated[str | None, Option(metavar="DIR", help="Build from the objects under DIR/raw-data/.")]


class Example(StrEnum):
    comments = "comments"
    orders = "orders"


Which = Annotated[Example, Option(help="The comments table and its archive, or a table of orders and a CSV file.")]


@app.command()
def demo(
    workdir: Annotated[str | None, Option(metavar="W", help="Default: a new temporary folder.")] = None,
    archive: RealObjects = None,
    example: Which = Example.comments,
) -> None:
    """Build a sandbox, fill it, and show the NULLs before and after."""
    from fill_assets.engine.report.coverage import nulls
    from fill_assets.engine.report.status import standing
    from fill_assets.engine.sections import Section, as_text
    from fill_assets.examples import orders
    from fill_assets.plugin import catalog_of

    settings = Settings(workdir or tempfile.mkdtemp(prefix="fill-demo-"))
    held, root = settings.work().sandbox(), settings.work().root
    if archive or not held or (held.table == orders.TABLE) != (example is Example.orders):
        with redirect_stdout(sys.stderr):
            sandbox(str(root), archive, example=example)
    runs: list[dict[str, Any]] = [{}]
    if example is Example.comments:
        from fill_assets.comments.record.columns import FILL_COLUMNS

        columns: tuple[str, ...] = FILL_COLUMNS
    else:
        columns = ("channel", "email_lower")
        sources = {"from": str(root / orders.CHANNELS)}, {"set": "email_lower = lower(email)"}
        runs = [{"key": "order_id", **source} for source in sources]
    catalog = catalog_of(settings, {})
    before = nulls(catalog.load(), columns)
    print(f"Filling the sandbox in {root} ...", file=sys.stderr)
    with flags.launcher(settings) as launch, redirect_stdout(steps := io.StringIO()):
        for config in runs:
            launch.command("run", config)
    after = nulls(catalog.load(), columns)
    rows = ({"column": name, "before": before[name], "after": after[name]} for name in columns)
    write_bytes(root / "demo.log", steps.getvalue().encode())
    Reporter().say(standing(settings.work(), catalog.load()).summary)
    Reporter().say(as_text([Section.of("NULLs per column", rows)]))
    Reporter().say(f"What each step did, with samples of the changes and the conflicts: {root / 'demo.log'}")
    Reporter().say(f"To look around: fill-comment-fields ui --workdir {shlex.quote(str(root))}")


@app.command()
def sandbox(
    workdir: flags.Workdir = None,
    archive: RealObjects = None,
    comments: Annotated[int | None, Option(min=1, help=f"Invent this many. Default: {_SANDBOX_COMMENTS}.")] = None,
    example: Which = Example.comments,
) -> None:
    """Build a local table to practise on, with values for it. It needs no account and no server."""
    from fill_assets.examples.orders import build_orders

    given = {"--archive": archive, "--comments": comments, "--example orders": example is Example.orders}
    if len(both := [flag for flag, value in given.items() if value]) > 1:
        raise UsageError(f"Both {both[0]} and {both[1]} are given. Give one.")
    settings = Settings(workdir, archive)
    work = settings.work()
    if example is Example.orders:
        catalog = build_orders(work)
    else:
        with importing_the_site():
            from fill_assets.examples.comments.sandbox import build_sandbox
            from resources.archive import Archive
        objects = Archive.from_settings(settings) if archive else None
        catalog = build_sandbox(work, objects, comments or _SANDBOX_COMMENTS)
    state = catalog.load()
    Reporter().say(
        f"Built a sandbox in {work.root}: {state.name} has {state.row_count:,} rows in {len(state.data_files)} files."
    )
