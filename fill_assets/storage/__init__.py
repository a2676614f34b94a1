"""Internal: local files, buckets and HTTP."""
