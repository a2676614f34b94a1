"""What the Dagster UI loads: the asset graph with the site's sensors. `defs` and `build_sensors` are public.

This folder and `resources/` have no __init__.py, so that they hide no folder of a host project.
"""

from fill_assets.environment import check_catalog_file, load_env_file

load_env_file()  # pyiceberg reads its settings when it is imported.
check_catalog_file()

import dagster as dg  # noqa: E402

from fill_assets import definitions  # noqa: E402
from fill_assets.assets.graph import Graph  # noqa: E402
from sensors.failures import push_journals_on_failure  # noqa: E402
from sensors.manifest import new_manifest  # noqa: E402


def build_sensors(*, name: str | None = None, archive: bool = True) -> list[dg.SensorDefinition]:
    """For `build_definitions` with the same arguments."""
    of_the_site = [make(Graph(name)) for make in (new_manifest, push_journals_on_failure)] if archive else []
    return [*definitions.build_sensors(name=name, archive=archive), *of_the_site]


defs = definitions.build_definitions(sensors=build_sensors())
