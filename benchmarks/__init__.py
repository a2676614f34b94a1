"""The product beside the method it replaces. Run `python -m benchmarks --help`."""
