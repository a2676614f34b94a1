"""Internal: what is known of each batch (journal, build, pre-image), and settling it from the catalog."""
