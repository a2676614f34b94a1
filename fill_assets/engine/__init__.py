"""Internal: the fill of any table. It imports neither Dagster nor any source that is particular to one table."""
