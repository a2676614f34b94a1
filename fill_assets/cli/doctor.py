"""Checks all that a real run needs, changing nothing. Each check calls the code that the run itself would."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from fill_assets.app.site import Site, catalog_of
from fill_assets.assets.resources import data_bucket
from fill_assets.comments.record.columns import ID
from fill_assets.comments.record.profile import Profile
from fill_assets.comments.review import is_of_comments
from fill_assets.comments.source import fill_spec
from fill_assets.engine import options
from fill_assets.errors import FillError, Refused, plain_os_errors
from fill_assets.settings import ARCHIVE_ROOT, R2, Settings, variable
from fill_assets.state.spec import Request


@dataclass(frozen=True)
class Finding:
    subject: str
    sound: bool
    detail: str


def examine(settings: Settings, profile: Profile, request: Request) -> Iterator[Finding]:
    work = settings.work()
    table = cache(lambda: catalog_of(settings, from_archive=is_of_comments(settings)))
    load = cache(lambda: table().load())

    def archive() -> str:
        from resources.archive import Archive

        source = Archive.from_settings(settings)
        if not (agencies := source.folders(ARCHIVE_ROOT)):
            raise Refused(f"{source.location} has no agency under {ARCHIVE_ROOT}/. Check --archive or FILL_ARCHIVE.")
        return f"{source.location} lists {len(agencies)} agencies."

    def catalog() -> str:
        return f"{load().name} is at snapshot {load().snapshot_id}."

    def table_format() -> str:
        load().require_writable()
        table().require_fillable()
        Site(work, table()).require_allowed(of_comments)
        return f"Iceberg v2, {load().row_count:,} rows in {len(load().data_files)} Parquet files."

    def columns() -> str:
        spec = fill_spec(load(), request, profile)
        return f"The table has the {len(spec.columns)} columns to fill from the profile {profile.name}."

    def bucket() -> str:
        return (
            f"{data_bucket().name} can be listed, "
            f"and holds {len(data_bucket().keys('staging/'))} objects under staging/."
        )

    def compaction() -> str:
        from resources.compaction import Compaction

        return f"Compaction is {Compaction(settings.table_name()).setting().state}."

    def disk() -> str:
        if (free := work.free_bytes() / 2**30) < options.MIN_FREE_GB:
            raise Refused(f"{work.root} has {free:.1f} GB free, expected {options.MIN_FREE_GB:g} or more. Free some.")
        return f"{free:.0f} GB are free in {work.root}."

    def lock() -> str:
        from resources.github import GitHub, require_writers
        from resources.lock import holder

        try:
            return f"Held by {holder(work)}."
        except Refused:
            if not (through_r2 and variable("GITHUB_TOKEN")):
                raise
        github = GitHub()
        require_writers(writers := github.writers(), github.repository)
        return f"Not held; `lock acquire` would stop {len(writers)} workflows of {github.repository}."

    reached = _finding(catalog)
    of_comments = ID in load().arrow_schema.names if reached.sound else is_of_comments(settings)
    through_r2 = not (work.sandbox() or settings.catalog_name()) and bool(variable(R2))
    yield from [_finding(archive)] if of_comments else []
    yield reached
    for check in (table_format, columns) if of_comments else (table_format,):
        yield _finding(check) if reached.sound else Finding(_subject(check), False, "Fix the catalog first.")
    applies = {
        bucket: through_r2 and of_comments,
        compaction: through_r2,
        disk: True,
        lock: through_r2 or (of_comments and not work.sandbox()),
    }
    yield from (_finding(check) for check, wanted in applies.items() if wanted)


def _subject(check: Callable[[], str]) -> str:
    return check.__name__.replace("_", " ")


def _finding(check: Callable[[], str]) -> Finding:
    try:
        with plain_os_errors():
            return Finding(_subject(check), True, check())
    except FillError as error:
        return Finding(_subject(check), False, str(error))
