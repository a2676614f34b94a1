"""What `ui` loads for any table but the comments: a graph without the archive, and nothing of the site."""

from fill_assets.environment import check_catalog_file

check_catalog_file()

from fill_assets.definitions import build_definitions, build_sensors  # noqa: E402

defs = build_definitions(sensors=build_sensors(archive=False), archive=False)
