"""Internal: values from a Python function."""
