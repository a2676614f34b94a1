"""Internal: the catalog, snapshots, manifests, delete files and the rows of data files."""
