"""The one way to `resources/`, the spicy-regs site. A fill of any other table never takes it.

A host project may have a `resources` of its own, so ours is imported only once it is known to be needed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from fill_assets.advice import Advice, Command, Option
from fill_assets.errors import Refused
from fill_assets.iceberg.catalog import Catalog
from fill_assets.settings import R2, Settings, variable
from fill_assets.state.workdir import WorkDir


@contextmanager
def importing_the_site() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "resources":
            raise
        raise Refused(
            "This fill needs the folder `resources` of fill-comment-fields, which a package of that name hides. "
            "Run it from an environment and a folder without that package."
        ) from None


def catalog_of(settings: Settings, r2: Mapping[str, str | None] | None = None, from_archive: bool = False) -> Catalog:
    """`r2` has values for the R2_CATALOG_ variables, where a Dagster resource has resolved them."""
    table, name, sandbox = settings.table_name(), settings.catalog_name(), settings.sandbox()
    if sandbox or name:
        return Catalog(table, name, sandbox.root if sandbox else None)
    if (r2 or {}).get(R2) or variable(R2):
        with importing_the_site():
            from resources.catalog import R2Catalog
        return R2Catalog(table, R2, stated=dict(r2 or {}))
    raise Refused(
        "No catalog is configured.",
        f"For the comments table on R2, set {R2}." if from_archive or settings.catalog == R2 else "",
        Advice("Name one of pyiceberg's configuration with {}, or try {}.", Option("catalog"), Command("sandbox")),
    )


@dataclass(frozen=True)
class Site:
    """The engine's policy. It demands something only of a fill from the archive or through the site's catalog."""

    work: WorkDir
    catalog: Catalog
    holder: str | None = None
    """Of the lock, where a Dagster resource has resolved it."""

    @property
    def is_through_r2(self) -> bool:
        uri = variable(R2)
        return self.catalog.name == R2 or (uri is not None and self.catalog.given_uri == uri.rstrip("/"))

    def needs_lock(self, from_archive: bool) -> bool:
        return (from_archive or self.is_through_r2) and not self.work.sandbox()

    def require_lock(self, from_archive: bool) -> None:
        if self.needs_lock(from_archive):
            with importing_the_site():
                from resources.lock import holder
            holder(self.work, self.holder)

    def require_allowed(self, from_archive: bool) -> None:
        if from_archive or self.is_through_r2:
            with importing_the_site():
                from resources.catalog import require_the_etl_allows_it
            require_the_etl_allows_it(self.catalog)
