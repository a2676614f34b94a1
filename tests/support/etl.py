"""DuckDB's own Iceberg extension, as the ETL runs it."""

from importlib.resources import files
from pathlib import Path

import duckdb

from tests.support.rest_catalog import TOKEN


def with_extensions(**config):
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    db = duckdb.connect(config={**offline, **config})
    for name in ("httpfs", "avro", "iceberg"):
        [path] = Path(str(files(f"duckdb_extension_{name}"))).rglob("*.duckdb_extension")
        db.load_extension(str(path))
    return db


def connect(catalog_url, minio=None, **config):
    """A connection with the REST catalog attached as `lake`."""
    db = with_extensions(**config)
    if minio:
        key, secret = minio.properties["s3.access-key-id"], minio.properties["s3.secret-access-key"]
        db.execute(
            f"""CREATE SECRET (TYPE s3, KEY_ID '{key}', SECRET '{secret}', ENDPOINT '127.0.0.1:{minio.port}',
                URL_STYLE 'path', USE_SSL false, REGION 'us-east-1')"""
        )
    db.execute(
        f"""ATTACH 'warehouse' AS lake (TYPE iceberg, ENDPOINT '{catalog_url}', TOKEN '{TOKEN}',
            ACCESS_DELEGATION_MODE 'none', DISABLE_MULTI_TABLE_COMMIT true)"""
    )
    return db
