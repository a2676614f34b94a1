"""The fill as a Dagster asset graph. `fill_assets.definitions` is public; every other module is internal."""
