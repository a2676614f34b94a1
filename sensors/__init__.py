"""Internal: the sensors. None of them starts a write."""
