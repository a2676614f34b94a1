"""Internal: finding the rows of a batch, and taking it back by cells or by rows."""
