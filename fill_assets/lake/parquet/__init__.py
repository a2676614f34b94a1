"""Internal: Parquet files, with no knowledge of Iceberg."""
