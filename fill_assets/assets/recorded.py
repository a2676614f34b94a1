"""What Dagster has on record of one asset, so that the view adds only what is missing or has changed."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import dagster as dg

from fill_assets.assets.step import Checked, Made, Results, Step

_MOST_RESULTS = 10_000


class Recorded:
    def __init__(self, step: Step, asset: str) -> None:
        self._instance, self._key = step.instance, step.graph.key(asset)
        self._results: dict[str, dict[str | None, Any]] = {}
        self._made_anew: set[str | None] = set()

    @cached_property
    def materialized(self) -> set[str]:
        """A partition that was launched again, and not made, shows as failed. It is left out."""
        storage = self._instance.event_log_storage
        attempted = storage.get_latest_asset_partition_materialization_attempts_without_materializations(self._key)
        return self._instance.get_materialized_partitions(self._key) - set(attempted)

    def fact(self, partition: str, name: str) -> object:
        """From the metadata of the materialization that the partition shows."""
        if partition not in self.materialized:
            return None
        [record] = self._instance.fetch_materializations(dg.AssetRecordsFilter(self._key, [partition]), 1).records
        assert record.asset_materialization is not None
        found = record.asset_materialization.metadata.get(name)
        return found and found.value

    def observed(self, partition: str) -> dict[str, object]:
        """The metadata of the partition's latest observation."""
        for record in self._instance.fetch_observations(dg.AssetRecordsFilter(self._key, [partition]), 1).records:
            if record.asset_observation and partition not in self._made_anew:
                return {name: found.value for name, found in record.asset_observation.metadata.items()}
        return {}

    def adding(self, made: Made) -> Made:
        """The UI shows only the check results that follow a materialization, so the earlier ones stop counting."""
        self._made_anew.add(made.partition)
        return made

    def result(self, partition: str | None, check: str) -> dg.AssetCheckEvaluation | None:
        if check not in self._results:
            key = dg.AssetCheckKey(self._key, check)
            history = self._instance.event_log_storage.get_asset_check_execution_history(key, _MOST_RESULTS)
            self._results[check] = {record.partition: record.evaluation for record in reversed(history)}
        latest = self._results[check].get(partition)
        counts = isinstance(latest, dg.AssetCheckEvaluation) and partition not in self._made_anew
        return latest if counts else None

    def lacks(self, partition: str | None, *checks: str) -> bool:
        return any(self.result(partition, check) is None for check in checks)

    def changed(self, results: Iterable[Checked]) -> Results:
        """Those that differ from the record."""
        for checked in results:
            verdict = checked.verdict
            last = self.result(checked.partition, verdict.name)
            if last is None or (last.passed, last.metadata["found"].value) != (verdict.passed, verdict.found):
                yield checked
