"""Internal: the sandboxes."""
