"""The site's catalog on R2."""

from dataclasses import dataclass, field
from typing import Any

from fill_assets.environment import required
from fill_assets.iceberg.catalog import Catalog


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
