"""Internal: an Iceberg table as snapshots, files, deletes and one conditional commit."""
