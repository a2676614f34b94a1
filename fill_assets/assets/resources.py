"""The outside world as Dagster resources.

A field that is left empty takes its environment variable when a run starts.
"""

import os
from typing import TYPE_CHECKING, Any

import dagster as dg
from dagster_duckdb import DuckDBResource
from pydantic import Field

from fill_assets import duck
from fill_assets.environment import required, variable
from fill_assets.errors import importing_the_site
from fill_assets.reporter import Reporter
from fill_assets.settings import HOLDER_VARIABLE, Settings
from fill_assets.storage import retry

if TYPE_CHECKING:
    from resources.bucket import Bucket

_R2_VARIABLES = {"r2_uri": "R2_CATALOG_URI", "r2_warehouse": "R2_CATALOG_WAREHOUSE", "r2_token": "R2_CATALOG_TOKEN"}


def _setting(description: str) -> Any:
    return Field(None, description=description)


class WorkDirectory(dg.ConfigurableResource[None]):
    """Holds the fill's plans, journals and pre-images. It is the truth; Dagster's history is a view."""

    path: str | None = _setting("A folder, or an s3://, gs:// or az:// URL. Default: FILL_WORKDIR.")


class SourceArchive(dg.ConfigurableResource[None]):
    """The regulations.gov archive."""

    location: str | None = _setting("A folder or s3://bucket. Default: the sandbox's, FILL_ARCHIVE or the public one.")


class IcebergCatalog(dg.ConfigurableResource[None]):
    """The catalog and the table. Every step after a prepare takes both from its receipt."""

    name: str | None = _setting("A catalog in pyiceberg's configuration. Default: FILL_CATALOG, or else R2.")
    table: str | None = _setting("As namespace.name. Default: the sandbox's, FILL_TABLE or default.comments.")
    r2_uri: str | None = _setting("R2_CATALOG_URI")
    r2_warehouse: str | None = _setting("R2_CATALOG_WAREHOUSE")
    r2_token: str | None = _setting("R2_CATALOG_TOKEN")

    @property
    def variables(self) -> dict[str, str | None]:
        return {name: getattr(self, field) for field, name in _R2_VARIABLES.items()}


class WritersLock(dg.ConfigurableResource[None]):
    """The lock that keeps the comments table's other writers out. Only fills from the archive or through R2 need it."""

    holder: str | None = _setting(HOLDER_VARIABLE)


class DataBucket(dg.ConfigurableResource[None]):
    """The bucket on R2 that holds staged reads and journals, reached through dagster-aws."""

    name: str | None = _setting("Default: R2_BUCKET_NAME, or else spicy-regs.")
    endpoint: str | None = _setting("R2_ENDPOINT")
    access_key_id: str | None = _setting("R2_ACCESS_KEY_ID")
    secret_access_key: str | None = _setting("R2_SECRET_ACCESS_KEY")

    def get(self) -> "Bucket":
        with importing_the_site():
            from resources.bucket import Bucket
        return Bucket((self.name or "").strip() or variable("R2_BUCKET_NAME") or "spicy-regs", self._client)

    def _client(self) -> Any:
        from dagster_aws.s3 import S3Resource  # It takes a second to import, and most runs never reach the bucket.

        def given(value: str | None, name: str) -> str:
            return (value or "").strip() or required(name, "the data bucket")

        # R2 has failed on boto3's default checksums, and S3Resource has no field to turn them off.
        for setting in ("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION"):
            os.environ[setting] = "when_required"
        return S3Resource(
            endpoint_url=given(self.endpoint, "R2_ENDPOINT"),
            aws_access_key_id=given(self.access_key_id, "R2_ACCESS_KEY_ID"),
            aws_secret_access_key=given(self.secret_access_key, "R2_SECRET_ACCESS_KEY"),
            region_name="auto",
            max_attempts=retry.QUICK,
        ).get_client()


class Terminal(dg.ConfigurableResource[None]):
    """Results on stdout, and progress on stderr."""

    as_json: bool = Field(default=False, description="Print only the result on stdout, as JSON.")

    def get(self) -> Reporter:
        return Reporter(as_json=self.as_json)


def data_bucket() -> "Bucket":
    return DataBucket().get()


def configured(settings: Settings) -> dict[str, dg.ConfigurableResource[Any]]:
    """A variable that is set is named as an EnvVar, so that the UI shows its name and never its value."""

    def variables(**names: str) -> dict[str, Any]:
        return {field: dg.EnvVar(name) for field, name in names.items() if variable(name)}

    work = {"path": str(settings.workdir)} if settings.workdir else variables(path="FILL_WORKDIR")
    keys = variables(access_key_id="R2_ACCESS_KEY_ID", secret_access_key="R2_SECRET_ACCESS_KEY")
    return {
        "work": WorkDirectory(**work),
        "archive": SourceArchive(location=settings.archive),
        "catalog": IcebergCatalog(name=settings.catalog, table=settings.table, **variables(**_R2_VARIABLES)),
        "lock": WritersLock(**variables(holder=HOLDER_VARIABLE)),
        "bucket": DataBucket(**variables(name="R2_BUCKET_NAME", endpoint="R2_ENDPOINT"), **keys),
        "second_engine": DuckDBResource(database=":memory:", connection_config=duck.CONFIG),
        "reporter": Terminal(),
    }
