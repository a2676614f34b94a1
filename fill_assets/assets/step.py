"""A step's view of its run, and how its results and errors reach Dagster.

A step yields `Made` and `Checked`, so that an asset and an op that runs several steps share the same code.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import dagster as dg
from dagster._core.definitions import data_version as versions
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData

from fill_assets.assets.graph import Graph
from fill_assets.assets.instance import process_tags
from fill_assets.assets.ui_terms import RunEvents, sentences
from fill_assets.engine.verdict import CheckFailed, Verdict
from fill_assets.errors import INTERRUPTED, FillError, Unfinished, as_fill_error, importing_the_site
from fill_assets.reporter import Reporter
from fill_assets.request import M, Request, only_of
from fill_assets.service import Service
from fill_assets.settings import HOLDER_VARIABLE, Settings
from fill_assets.state.workdir import WorkDir

if TYPE_CHECKING:
    from resources.archive import Archive


@dataclass(frozen=True)
class Made:
    asset: str
    partition: str
    metadata: dict[str, Any]
    whole: bool = True
    """False records an observation: the step looked at the partition, and left it unmade."""
    version: str = "the only one"
    """When it changes, the UI shows the assets downstream as unsynced."""


@dataclass(frozen=True)
class Checked:
    asset: str
    partition: str | None
    verdict: Verdict
    severity: dg.AssetCheckSeverity = dg.AssetCheckSeverity.ERROR


Results = Iterator[Made | Checked]


class Stopped(dg.Failure):
    """An operator's error as a Dagster failure. The CLI takes the error back out."""

    def __init__(self, error: FillError, graph: Graph | None = None) -> None:
        super().__init__(sentences(error.advice, graph), {"exit code": error.exit_code}, allow_retries=False)
        self.error = error


@dataclass
class Step:
    graph: Graph
    instance: dg.DagsterInstance
    resources: Any
    config: dict[str, Any] = field(default_factory=dict)
    partitions: Sequence[str] = ()
    context: dg.OpExecutionContext | None = None
    """A sensor has none."""

    def resource(self, name: str) -> Any:
        return getattr(self.resources, self.graph.named(name))

    @property
    def settings(self) -> Settings:
        """The step's own config goes before the resource's."""
        catalog = self.resource("catalog")
        return Settings(
            workdir=(self.resource("work").path or "").strip() or None,
            archive=self.resource("archive").location,
            catalog=self.config.get("catalog") or catalog.name,
            table=self.config.get("table") or catalog.table,
        )

    @cached_property
    def work(self) -> WorkDir:
        return self.settings.work()

    @cached_property
    def reporter(self) -> Reporter:
        return replace(self.events, terminal=self.resource("reporter").get())

    @property
    def events(self) -> RunEvents:
        """For what only the UI needs to be told."""
        assert self.context is not None
        return RunEvents(self.context, self.graph)

    @property
    def archive(self) -> "Archive":
        with importing_the_site():
            from resources.archive import Archive

        return Archive.from_settings(self.settings)

    @cached_property
    def service(self) -> Service:
        return Service(
            self.settings,
            self.reporter if self.context else Reporter(),
            variables=self.resource("catalog").variables | {HOLDER_VARIABLE: self.resource("lock").holder},
            second_engine=self.resource("second_engine").get_connection,
        )

    def options(self, model: type[M]) -> M:
        return model.of(only_of(model, self.config))

    @property
    def request(self) -> Request:
        return self.options(Request)


def run(graph: Graph, context: Any, body: Callable[[Step], Results]) -> Iterator[Any]:
    """End a step with the operator's message alone: a chained library error could quote a secret."""
    op = getattr(context, "op_execution_context", context)
    keys = op.partition_keys if op.has_partition_key or op.has_partition_key_range else ()
    config = {name: value for name, value in (op.op_config or {}).items() if value is not None}
    step = Step(graph, op.instance, op.resources, config, keys, op)
    if graph.name is None:  # Its steps all run in the run's own process.
        op.instance.add_run_tags(op.run.run_id, process_tags(op.run.run_id))
    try:
        yield from _events(step, body(step), op.selected_asset_keys if op.has_assets_def else set())
        return
    except (Exception, KeyboardInterrupt, dg.DagsterExecutionInterruptedError) as error:
        stop = as_stop(error)
    raise Stopped(stop, graph)


def as_stop(error: BaseException) -> FillError:
    """An error or an interrupt, as the operator is told of it."""
    return as_fill_error(error) if isinstance(error, Exception) else Unfinished(INTERRUPTED)


def _events(step: Step, results: Results, own: set[dg.AssetKey]) -> Iterator[Any]:
    """Only a result lets the run go on to the steps downstream, but it would count for every partition of the run."""
    for result in results:
        key = step.graph.key(result.asset)
        if isinstance(result, Checked):
            yield _evaluation(step, key, result)
        elif result.whole and key in own and list(step.partitions) == [result.partition]:
            version = dg.DataVersion(result.version)
            yield dg.MaterializeResult(asset_key=key, metadata=result.metadata, data_version=version)
        elif result.whole:
            yield dg.AssetMaterialization(key, None, result.metadata, result.partition, _provenance(step, result))
        else:
            yield dg.AssetObservation(key, partition=result.partition, metadata=result.metadata)


def _provenance(step: Step, made: Made) -> dict[str, str]:
    """Dagster adds these tags to a result. Without them, any unmade partition upstream shows an asset as unsynced."""
    tags = {versions.CODE_VERSION_TAG: "unversioned", versions.DATA_VERSION_TAG: made.version}
    for key in map(step.graph.key, step.graph.upstream(made.asset)):
        latest = [record.storage_id for record in step.instance.fetch_materializations(key, 1).records]
        tags[versions.get_input_event_pointer_tag(key)] = str(latest[0]) if latest else versions.NULL_EVENT_POINTER
        tags[versions.get_input_data_version_tag(key)] = versions.DEFAULT_DATA_VERSION.value
    return tags


def _evaluation(step: Step, key: dg.AssetKey, checked: Checked) -> dg.AssetCheckEvaluation:
    """The UI shows a result under a partition only if it names that partition's latest materialization."""
    verdict, target = checked.verdict, None
    of_partition = dg.AssetRecordsFilter(key, asset_partitions=[checked.partition] if checked.partition else None)
    for record in step.instance.fetch_materializations(of_partition, 1).records:
        target = AssetCheckEvaluationTargetMaterializationData(
            storage_id=record.storage_id, run_id=record.run_id, timestamp=record.timestamp
        )
    told = {"expected": verdict.expected, "found": verdict.found}
    told |= {} if verdict.passed else {"do": sentences(verdict.remedy, step.graph)}
    return dg.AssetCheckEvaluation(
        key,
        verdict.name,
        verdict.passed,
        {name: dg.MetadataValue.text(text) for name, text in told.items()},
        target,
        checked.severity if verdict.conclusive else dg.AssetCheckSeverity.WARN,
        partition=checked.partition,
    )


def checked_or_refused(asset: str, partition: str | None, verdicts: Sequence[Verdict]) -> Results:
    yield from (Checked(asset, partition, verdict) for verdict in verdicts)
    if failed := next((verdict for verdict in verdicts if not verdict.passed), None):
        raise CheckFailed(failed)


def checked_asset(
    graph: Graph, spec: dg.AssetSpec, make: Callable[[Step], Results], check: Callable[[Step], Results], **options: Any
) -> dg.AssetsDefinition:
    """An asset whose checks can also run alone, which makes nothing. The options are those of `multi_asset`."""
    name = graph.named(spec.key.path[-1])

    @dg.multi_asset(name=name, specs=[spec], required_resource_keys=graph.resources, can_subset=True, **options)
    def asset(context: dg.AssetExecutionContext) -> Any:
        body = make if context.selected_asset_keys else lambda step: with_totals(step, check(step))
        yield from run(graph, context, body)

    return asset


def with_totals(step: Step, results: Results) -> Results:
    """A run of checks with no partition, as "Execute all" starts, also needs one result for each check as a whole."""
    worst: dict[tuple[str, str], Checked] = {}
    try:
        for result in results:
            yield result
            if isinstance(result, Checked) and result.partition:
                name = result.asset, result.verdict.name
                worst[name] = worst[name] if name in worst and not worst[name].verdict.passed else result
    finally:
        if not step.partitions:
            yield from (replace(result, partition=None) for result in worst.values())
