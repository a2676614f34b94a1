"""Internal: what the builds and pre-images of earlier releases need."""
