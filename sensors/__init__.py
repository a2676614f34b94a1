"""Internal: the sensors. None of them starts a write."""

from fill_assets.lake.settings import check_catalog_file, load_env_file

load_env_file()
check_catalog_file()
