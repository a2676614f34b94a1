"""The one door to the comments plug-in, `comments/`, and to its site, `resources/`.

A fill of any other table loads neither, since a host project may have a `resources` of its own.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

from fill_assets.advice import Advice, Command, Option
from fill_assets.engine.context import Policy
from fill_assets.engine.report.status import Standing
from fill_assets.environment import variable
from fill_assets.errors import Refused, importing_the_site
from fill_assets.iceberg.catalog import Catalog
from fill_assets.request import FromArchive, Request
from fill_assets.settings import R2, Settings, default_table
from fill_assets.state.receipt import all_prepared
from fill_assets.state.workdir import WorkDir

if TYPE_CHECKING:
    from fill_assets.comments.plugin import CommentsPlugin

Variables = Mapping[str, str | None]
"""Values that go before the environment's, where a Dagster resource has resolved them."""


def comments() -> "CommentsPlugin":
    with importing_the_site():
        return cast("CommentsPlugin", import_module("fill_assets.comments.plugin").CommentsPlugin())


def with_the_read(work: WorkDir, found: Standing, fill: str | None) -> Standing:
    """Add how far the archive's read is. The rest of the plug-in is not loaded, so that `status` stays quick."""
    from fill_assets.comments.review import status

    return status(work, found, fill)


def is_for(request: Request) -> bool:
    return isinstance(request.source, FromArchive)


def is_used_in(settings: Settings) -> bool:
    """Whether the work directory has worked with the archive, or is new and meant for the comments table."""
    work = settings.work()
    prepares = all_prepared(work).values()
    if work.plans.exists() or work.fetched_reads.exists() or any(is_for(p.receipt.request) for p in prepares):
        return True
    return not prepares and settings.table_name() == default_table()


def catalog_of(settings: Settings, variables: Variables) -> Catalog:
    table, name, sandbox = settings.table_name(), settings.catalog_name(), settings.sandbox()
    if sandbox or name:
        return Catalog(table, name, sandbox.root if sandbox else None)
    if variables.get(R2) or variable(R2):
        with importing_the_site():
            from resources.catalog import R2Catalog
        return R2Catalog(table, R2, given=dict(variables))
    is_of_the_site = settings.catalog == R2 or table == default_table()
    raise Refused(
        "No catalog is configured.",
        f"For the comments table on R2, set {R2}." if is_of_the_site else "",
        Advice("Name one of pyiceberg's configuration with {}, or try {}.", Option("catalog"), Command("sandbox")),
    )


def policy_of(work: WorkDir, catalog: Catalog, of_the_archive: bool, variables: Variables) -> Policy:
    """The site's, for a fill from the archive or in the site's catalog, however that catalog is named."""
    if of_the_archive or is_the_sites(catalog, variables):
        with importing_the_site():
            from resources.policy import SitePolicy
        return SitePolicy(work, catalog, variables)
    return Policy()


def is_the_sites(catalog: Catalog, variables: Variables) -> bool:
    if catalog.name == R2:
        return True
    uri = variables.get(R2) or variable(R2)
    return uri is not None and not catalog.sandbox_root and _place(uri) in map(_place, catalog.uris)


def _place(uri: str) -> tuple[str | None, int | None, str]:
    parts = urlsplit(uri.strip())
    return parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme), parts.path.rstrip("/")
