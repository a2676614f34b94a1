"""The site's catalog on R2, and the tables of it that must not be filled."""

from dataclasses import dataclass, field
from typing import Any

from fill_assets.environment import required
from fill_assets.errors import Refused
from fill_assets.iceberg.catalog import Catalog

_ROW_DIGESTS = "etl_receipts"


@dataclass
class R2Catalog(Catalog):
    given: dict[str, str | None] = field(default_factory=dict, repr=False, compare=False)
    """Values that go before the R2_CATALOG_ variables."""

    def configuration(self) -> tuple[str, dict[str, Any]]:
        def setting(name: str) -> str:
            return (self.given.get(name) or "").strip() or required(name, "the R2 catalog")

        return "r2", {
            "type": "rest",
            "uri": setting("R2_CATALOG_URI"),
            "warehouse": setting("R2_CATALOG_WAREHOUSE"),
            "token": setting("R2_CATALOG_TOKEN"),
            "s3.region": "auto",
            "s3.connect-timeout": "30",
            "s3.request-timeout": "120",
        }


def require_the_etl_allows_it(catalog: Catalog) -> None:
    namespace, _, name = catalog.table.rpartition(".")
    if catalog.has(twin := f"{namespace}_native.{name}"):
        raise Refused(
            f"{catalog.table} has a twin {twin}, which its ETL now writes instead, so nobody would read this fill. "
            "Fill the twin through its own ETL."
        )
    if name != _ROW_DIGESTS and catalog.has(sibling := f"{namespace}.{_ROW_DIGESTS}"):
        raise Refused(
            f"{catalog.table} has a sibling table {sibling}, so its ETL would refuse every row that a fill changes. "
            "Fill this table through its own ETL."
        )
