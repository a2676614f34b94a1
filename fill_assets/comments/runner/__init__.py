"""Internal: the steps of the GitHub workflow."""
