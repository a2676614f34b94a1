"""Internal: the outside world (archive, catalog, bucket, lock, work directory). Nothing here knows about comments."""
