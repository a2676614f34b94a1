"""What the assets share: their partitions, and how verdicts, results and errors reach Dagster."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec

import dagster as dg
import pyarrow as pa

from fill_assets.comments.record.shapes import SHAPES
from fill_assets.engine.sections import Section
from fill_assets.engine.verdict import CheckFailed, Verdict
from resources.errors import INTERRUPTED, FillError, Unfinished, as_fill_error

P = ParamSpec("P")
Events = Iterator[Any]

warnings.filterwarnings("ignore", category=dg.PreviewWarning)
warnings.filterwarnings("ignore", category=dg.BetaWarning)

BY_SHAPE = dg.StaticPartitionsDefinition(list(SHAPES))
BY_CHUNK = dg.DynamicPartitionsDefinition(name="chunks")
BY_PROFILE = dg.DynamicPartitionsDefinition(name="profiles")
BY_SCOPE = dg.DynamicPartitionsDefinition(name="scopes")
BY_BATCH = dg.DynamicPartitionsDefinition(name="batches")


class Stopped(dg.Failure):
    """An operator's error as a Dagster failure. The CLI takes the error back out."""

    def __init__(self, error: FillError) -> None:
        super().__init__(str(error), {"exit code": error.exit_code}, allow_retries=False)
        self.error = error


def reported(body: Callable[P, Events]) -> Callable[P, Events]:
    """End a step with the operator's message alone: a chained library error could quote a secret."""

    @functools.wraps(body)
    def run(*args: P.args, **kwargs: P.kwargs) -> Events:
        try:
            yield from body(*args, **kwargs)
            return
        except (KeyboardInterrupt, dg.DagsterExecutionInterruptedError):
            stop: FillError = Unfinished(INTERRUPTED)
        except Exception as error:
            stop = as_fill_error(error)
        raise Stopped(stop)

    return run


def add_partitions(
    instance: dg.DagsterInstance, partitions: dg.DynamicPartitionsDefinition, keys: Iterable[str]
) -> None:
    instance.add_dynamic_partitions(str(partitions.name), list(keys))


def covering(instance: dg.DagsterInstance, by: dg.DynamicPartitionsDefinition, keys: Sequence[str]) -> dict[str, str]:
    """The tags of one run over the smallest range of partitions that covers `keys`."""
    add_partitions(instance, by, keys)
    chosen = set(keys)
    ordered = [key for key in instance.get_dynamic_partitions(str(by.name)) if key in chosen]
    return {"dagster/asset_partition_range_start": ordered[0], "dagster/asset_partition_range_end": ordered[-1]}


def after(*assets: str) -> list[dg.AssetDep]:
    """Each step is partitioned in its own way. Dagster would otherwise look upstream for the very same key."""
    return [dg.AssetDep(asset, partition_mapping=dg.AllPartitionMapping()) for asset in assets]


def check_specs(asset: str, partitions: dg.PartitionsDefinition[Any] | None, **checks: str) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(name, asset=asset, description=description, partitions_def=partitions)
        for name, description in checks.items()
    ]


def check_result(
    asset: str, verdict: Verdict, severity: dg.AssetCheckSeverity = dg.AssetCheckSeverity.ERROR
) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        severity=severity, asset_key=asset, check_name=verdict.name, passed=verdict.passed, metadata=_told(verdict)
    )


def check_event(asset: str, partition: str, verdict: Verdict) -> dg.AssetCheckEvaluation:
    """A result for one partition of a run that covers several, which `check_result` cannot record."""
    return dg.AssetCheckEvaluation(
        dg.AssetKey(asset), verdict.name, verdict.passed, metadata=_told(verdict), partition=partition
    )


def results_then_refusal(asset: str, verdicts: Sequence[Verdict]) -> Events:
    yield from (check_result(asset, verdict) for verdict in verdicts)
    if failed := next((verdict for verdict in verdicts if not verdict.passed), None):
        raise CheckFailed(failed)


def _told(verdict: Verdict) -> dict[str, dg.MetadataValue[Any]]:
    told = {"expected": verdict.expected, "found": verdict.found, **({} if verdict.passed else {"do": verdict.remedy})}
    return {name: dg.MetadataValue.text(text) for name, text in told.items()}


def as_metadata(sections: Iterable[Section]) -> dict[str, Any]:
    """Tables of plain text. Nothing from a comment is ever handed to the UI as Markdown."""
    return {
        section.title: dg.MetadataValue.table(
            [dg.TableRecord({name: str(value) for name, value in row.items()}) for row in section.rows],
            dg.TableSchema([dg.TableColumn(name) for name in section.rows[0]]),
        )
        for section in sections
        if section.rows
    }


def column_schema(schema: pa.Schema) -> dict[str, Any]:
    return {"dagster/column_schema": dg.TableSchema([dg.TableColumn(field.name, str(field.type)) for field in schema])}
