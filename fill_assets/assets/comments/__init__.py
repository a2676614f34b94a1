"""The assets that read the regulations.gov archive. Only a graph with `archive` imports them."""
