"""Internal: what the CLI, the assets and Python share."""
