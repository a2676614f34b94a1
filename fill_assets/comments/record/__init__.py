"""Internal: what an archive object means: columns, record shapes and profiles."""
