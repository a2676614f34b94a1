"""Internal: holds the journals against the table, and checks the commits that are in it."""
