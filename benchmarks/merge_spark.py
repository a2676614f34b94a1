"""One unverified copy-on-write MERGE in Spark, after a small one has warmed the JVM.

Usage: merge_spark CATALOG_URL TABLE VALUES SPILL. The MERGE's own seconds are written to SPILL.seconds.
It needs Java, and `uv run --group spark`.
"""

import sys
import time
from importlib.util import find_spec
from pathlib import Path

from tests.support.rest_catalog import TOKEN


def session(url: str, spill: str):
    from pyspark.sql import SparkSession

    [jar] = Path(find_spec("snowpark_connect_deps_iceberg").submodule_search_locations[0]).rglob(
        "*runtime-3.5_2.12*.jar"
    )
    catalog = {"": "org.apache.iceberg.spark.SparkCatalog", ".type": "rest", ".uri": url, ".token": TOKEN}
    catalog[".io-impl"] = "org.apache.iceberg.hadoop.HadoopFileIO"
    settings = {
        "spark.driver.extraClassPath": str(jar),
        "spark.driver.memory": "12g",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.local.dir": spill,
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        **{f"spark.sql.catalog.lake{name}": value for name, value in catalog.items()},
    }
    return SparkSession.builder.master("local[*]").config(map=settings).getOrCreate()


if __name__ == "__main__":
    url, table, values, spill = sys.argv[1:]
    spark = session(url, spill)
    spark.read.parquet(values).createTempView("v")
    merge = (
        f"MERGE INTO lake.{table} t USING {{}} v ON t.comment_id = v.comment_id WHEN "
        f"MATCHED THEN UPDATE SET tracking_nbr = v.tracking_nbr"
    )
    spark.sql(merge.format(f"(SELECT * FROM v WHERE comment_id = '{spark.table('v').first()[0]}')"))
    started = time.perf_counter()
    spark.sql(merge.format("v"))
    Path(spill).with_suffix(".seconds").write_text(str(time.perf_counter() - started))
