"""Source rows from a query: over tables of the catalog, or in a database."""
