"""Internal: the regulations.gov archive as a source of values, and how its fill is run in production."""
