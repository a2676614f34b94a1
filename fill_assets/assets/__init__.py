"""Internal: the Dagster assets, checks, jobs and resources. They wire the steps together and hold no rule."""
