"""Internal: expressions and predicates in DuckDB's SQL."""
