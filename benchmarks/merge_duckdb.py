"""One unverified MERGE in DuckDB's Iceberg extension, on all cores.

Usage: merge_duckdb CATALOG_URL TABLE VALUES SPILL

VALUES is a Parquet file, or a SELECT over the catalog `lake`.
"""

import sys

from tests.support import etl

if __name__ == "__main__":
    url, table, values, spill = sys.argv[1:]
    source, parameters = (f"({values})", []) if values.startswith("SELECT ") else ("read_parquet(?)", [values])
    etl.connect(url, temp_directory=spill, preserve_insertion_order=False).execute(
        f"""MERGE INTO lake.{table} t USING {source} v ON t.comment_id = v.comment_id
            WHEN MATCHED THEN UPDATE SET tracking_nbr = v.tracking_nbr""",
        parameters,
    )
