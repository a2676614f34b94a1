"""Internal: the catalog, storage, Parquet and the work directory. Nothing here knows what a fill is."""
