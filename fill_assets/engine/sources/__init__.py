"""Internal: where values come from. A source gives the engine source rows, or computes values from the rows."""
