"""The Python interface. `fill_assets` exports its public names."""
