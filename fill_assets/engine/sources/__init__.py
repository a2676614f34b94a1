"""Internal: where values come from. A source gives the engine copies, or computes values from the rows."""
