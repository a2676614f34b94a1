"""Internal: the staged read, and its transfer through the data bucket."""
