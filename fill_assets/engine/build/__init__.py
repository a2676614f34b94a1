"""Internal: copying chunks, writing rows, the sink, and verifying what it stored."""
