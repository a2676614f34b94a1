"""Internal: source rows from files and folders."""
