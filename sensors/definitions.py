"""What the Dagster UI loads: the asset graph with its sensors."""

from fill_assets.definitions import build_definitions
from resources.settings import load_env_file

load_env_file()
defs = build_definitions()
