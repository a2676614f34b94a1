"""Checks all that a real run needs, changing nothing. Each check calls the code that the run itself would."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from fill_assets import plugin
from fill_assets.assets.resources import data_bucket
from fill_assets.environment import variable
from fill_assets.errors import FillError, Refused, plain_os_errors
from fill_assets.request import MIN_FREE_GB, Request
from fill_assets.service import Service
from fill_assets.settings import ARCHIVE_ROOT, R2, Settings, default_table


@dataclass(frozen=True)
class Finding:
    subject: str
    sound: bool
    detail: str


def examine(settings: Settings, profile: str | None, chosen: Sequence[str]) -> Iterator[Finding]:
    """With no work directory, the disk that is checked is that of the current folder."""
    if not (settings.workdir or variable("FILL_WORKDIR")):
        settings = replace(settings, workdir=Path.cwd() / "fill-work")
    settings = Service(settings).settings_to_prepare(of_the_archive=True)
    work = settings.work()
    table = cache(lambda: plugin.catalog_of(settings, {}))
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
        plugin.policy_of(work, table(), of_comments, {}).require_allowed()
        version = load().table.format_version
        return f"Iceberg v{version}, {load().row_count:,} rows in {len(load().data_files)} Parquet files."

    def columns() -> str:
        from fill_assets.comments.record.profile import load_profile
        from fill_assets.comments.source import fill_spec

        loaded = load_profile(profile, work.profiles)
        spec = fill_spec(load(), Request.of({"columns": chosen}), loaded)
        return f"The table has the {len(spec.columns)} columns to fill from the profile {loaded.name}."

    def bucket() -> str:
        data = data_bucket()
        return f"{data.name} can be listed, and holds {len(data.keys('staging/'))} objects under staging/."

    def compaction() -> str:
        from resources.compaction import Compaction

        return f"Compaction is {Compaction(settings.table_name()).setting().state}."

    def disk() -> str:
        if (free := work.free_bytes() / 2**30) < MIN_FREE_GB:
            raise Refused(f"{work.root} has {free:.1f} GB free, expected {MIN_FREE_GB:g} or more. Free some.")
        return f"{free:.0f} GB are free in {work.root}."

    def lock() -> str:
        from resources.github import GitHub, require_writers
        from resources.policy import holder

        try:
            return f"Held by {holder(work)}."
        except Refused:
            if not (through_r2 and variable("GITHUB_TOKEN")):
                raise
        github = GitHub()
        require_writers(writers := github.writers(), github.repository)
        return f"Not held; `lock acquire` would stop {len(writers)} workflows of {github.repository}."

    reached = _finding(catalog)
    of_comments = plugin.comments().is_its_table(load()) if reached.sound else settings.table_name() == default_table()
    is_named = bool(work.sandbox() or settings.catalog_name())
    through_r2 = plugin.is_the_sites(table(), {}) if reached.sound else bool(variable(R2)) and not is_named
    yield from [_finding(archive)] if of_comments else []
    yield reached
    for check in (table_format, columns) if of_comments else (table_format,):
        yield (
            _finding(check)
            if reached.sound
            else Finding(_subject(check), False, "It cannot be checked until the table loads.")
        )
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
