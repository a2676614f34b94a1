"""Internal: building, verifying, committing and undoing batches."""
