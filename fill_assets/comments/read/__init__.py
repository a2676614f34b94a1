"""Internal: plans, and the parts read from the archive."""
