"""Internal: Parquet footers, and the splice that copies column chunks."""
