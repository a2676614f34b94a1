"""Internal: rebasing on the commits of other writers, the one commit, and sweep."""
