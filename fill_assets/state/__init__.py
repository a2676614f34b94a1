"""Internal: what the work directory and the table record of each fill."""
