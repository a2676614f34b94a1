"""Internal: parses arguments, launches jobs and sets the exit code."""
