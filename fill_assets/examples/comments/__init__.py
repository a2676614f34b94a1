"""Internal: a synthetic archive, and a table as an older ETL would have left it."""
