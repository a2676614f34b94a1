"""Internal: the second engine, which proves each commit and shares no reading code with the rest."""
