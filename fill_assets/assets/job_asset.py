"""A job as one asset with its checks. It needs no resource, partition or other definition."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import dagster as dg

from fill_assets.advice import Advice, Command
from fill_assets.assets.step import Stopped, as_stop
from fill_assets.assets.ui_terms import RunEvents, sentences
from fill_assets.engine.report.history import PastFill
from fill_assets.engine.report.result import FillResult
from fill_assets.engine.verdict import Verdict
from fill_assets.errors import UsageError
from fill_assets.job_file import SETTINGS, JobFile
from fill_assets.reporter import counted
from fill_assets.request import Request, RunOptions, request_and
from fill_assets.service import Service
from fill_assets.settings import Settings

VERIFIED, AUDIT, COMPLETE = "verified", "audit", "complete"
_CHECKS = {
    VERIFIED: "Each batch of the run has exactly the planned files, rows and cells.",
    AUDIT: "By the table's own history, read in DuckDB, the job's batches changed only the planned cells.",
    COMPLETE: "No cell was left for a conflict or a refusal.",
}
_text = dg.MetadataValue.text


def build_job_asset(
    job: str | Path | None = None, options: Mapping[str, Any] | None = None, **asset: Any
) -> dg.AssetsDefinition:
    """Make an asset that does what `run --job` does, and audits its commits.

    `options` has the keys of a job file, and wins over the file or stands in its place. The other arguments are those
    of `dagster.asset`, such as `deps`, `key` and `group_name`. By default, the asset has the job's name.
    """
    file, given = JobFile.read(job) if job else None, dict(options or {})
    settings = Settings(**{name: given.pop(name, None) for name in SETTINGS})
    given = {"audit": True, "recurring": True} | (file.options(given) if file else given)
    request, run_options = request_and(RunOptions, given)
    _require_an_asset(request, run_options)

    word = re.sub(r"\W", "_", str(request.name), flags=re.ASCII)
    name, prefix = asset.pop("name", word), asset.pop("key_prefix", ())
    key = dg.AssetKey.from_coercible(asset.pop("key", None) or dg.AssetKey(name).with_prefix(prefix))
    checks = [check for check in _CHECKS if check != AUDIT or run_options.audit]
    specs = [dg.AssetCheckSpec(check, asset=key, description=_CHECKS[check]) for check in checks]
    description = f"COMMITS to the table: the job {request.name}."
    arguments: dict[str, Any] = {"description": description, "kinds": {"iceberg"}, "pool": word, **asset}

    def fill(context: dg.AssetExecutionContext) -> Any:
        try:
            service = Service(file.settings(settings) if file else settings, RunEvents(context.op_execution_context))
            yield from _run(service, *request_and(RunOptions, given))
            return
        except (Exception, KeyboardInterrupt, dg.DagsterExecutionInterruptedError) as error:
            stop = as_stop(error)
        raise Stopped(stop)

    made: dg.AssetsDefinition = dg.asset(key=key, check_specs=specs, **arguments)(fill)
    return made


def _require_an_asset(request: Request, options: RunOptions) -> None:
    if request.name is None:
        raise UsageError("A job needs a name. Give a job file, or `name` among the options.")
    for option in ("dry_run", "preview", "build_only"):
        if getattr(options, option):
            raise UsageError(f"With {option}, the asset {request.name} would not fill its table. Leave that out.")


def _run(service: Service, request: Request, options: RunOptions) -> Iterator[Any]:
    try:
        result = service.run(request, options)
    except Exception:
        of_batches = (_verified(service), _audited(service, None))
        yield from (_as_result(verdict) for verdict in of_batches if not verdict.passed)
        raise
    verdicts = [_verified(service), *([_audited(service, result)] if options.audit else []), _complete(result)]
    yield dg.MaterializeResult(metadata=_metadata(service, result), check_results=list(map(_as_result, verdicts)))


def _verified(service: Service) -> Verdict:
    batches = [[verdict for verdict in found if verdict.name != AUDIT] for found in service.verdicts.values()]
    return _worst(VERIFIED, [verdicts for verdicts in batches if verdicts])


def _audited(service: Service, result: FillResult | None) -> Verdict:
    """A batch that an earlier run's audit found wrong fails the check for as long as it stands."""
    batches = [[verdict for verdict in found if verdict.name == AUDIT] for found in service.verdicts.values()]
    if result and _has_a_wrong_batch(service, result.name):
        remedy = Advice("{} names it.", Command.of("audit", workdir=result.workdir, fill=result.name))
        return Verdict(AUDIT, False, "no wrong batch in the table", "one of an earlier run", remedy)
    return _worst(AUDIT, [verdicts for verdicts in batches if verdicts])


def _has_a_wrong_batch(service: Service, name: str) -> bool:
    """The table is loaded only if the work directory knows of one, which may have been rolled back since."""

    def has_failed(history: list[PastFill]) -> bool:
        return any(line.name == name and line.outcome == "failed" for line in history)

    return has_failed(service.history(None)) and has_failed(service.history(service.table(name)))


def _worst(check: str, batches: list[list[Verdict]]) -> Verdict:
    failed = [verdict for verdicts in batches for verdict in verdicts if not verdict.passed]
    if worst := max(failed, key=lambda verdict: verdict.conclusive, default=None):
        return Verdict(check, False, worst.expected, worst.found, worst.remedy, worst.conclusive)
    found = f"that {counted(len(batches), 'batch')} passed" if batches else "no new batch to check"
    return Verdict(check, True, "batches that are as planned", found, "")


def _complete(result: FillResult) -> Verdict:
    remedy = Advice("{} lists them.", Command.of("report", workdir=result.workdir, fill=result.name))
    return Verdict.compare(COMPLETE, "0 cells left", f"{counted(result.cells_left, 'cell')} left", remedy)


def _as_result(verdict: Verdict) -> dg.AssetCheckResult:
    told = {"expected": verdict.expected, "found": verdict.found} | ({} if verdict.passed else {"do": verdict.remedy})
    is_error = verdict.conclusive and verdict.name != COMPLETE
    return dg.AssetCheckResult(
        check_name=verdict.name,
        passed=verdict.passed,
        severity=dg.AssetCheckSeverity.ERROR if is_error else dg.AssetCheckSeverity.WARN,
        metadata={name: _text(sentences(text, None)) for name, text in told.items()},
    )


def _metadata(service: Service, result: FillResult) -> dict[str, Any]:
    """A result may have the commits of the job's earlier runs too. This run has verified only its own."""
    verified = {batch for batch, found in service.verdicts.items() if any(verdict.name != AUDIT for verdict in found)}
    commits = [commit for commit in result.commits if (commit.prepare_id, commit.batch) in verified]
    return {
        "fill": _text(result.name),
        "outcome": _text(result.summary if commits else "This run committed nothing."),
        "rows changed": sum(commit.rows_changed for commit in commits),
        "commits": len(commits),
        "cells left": result.cells_left,
        "work directory": _text(str(result.workdir)),
    } | ({"snapshot": _text(str(commits[-1].snapshot_id))} if commits else {})
