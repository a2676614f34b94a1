"""The workflow's inputs. They arrive as JSON in one variable, so no shell ever sees them."""

import json
from dataclasses import dataclass

from fill_assets.comments.stage.transfer import digest_of, prefix_of
from fill_assets.engine.reconcile.recovery import Clear
from fill_assets.environment import required
from fill_assets.errors import UsageError
from fill_assets.request import DEFAULT_PROFILE

_NEEDED = {
    "prepare": ["reads_sha256"],
    "pilot": ["reads_sha256", "pilot_docket"],
    "fill": ["reads_sha256"],
    "undo": ["undo_batch", "expected_snapshot"],
}


@dataclass(frozen=True)
class Inputs:
    operation: str
    prefix: str
    reads_sha256: str
    profile: str
    columns: str | None
    docket: str | None
    undo_batch: int
    expected_snapshot: int
    max_batches: int | None
    clear_failure: Clear | None
    accept_drift: bool


def _given() -> dict[str, str]:
    inputs = json.loads(required("FILL_INPUTS", "a step of the workflow"))
    return {name: str(value).strip() for name, value in inputs.items() if value is not None and str(value).strip()}


def staging_prefix() -> str:
    """For the steps that must run even when another input is wrong."""
    return prefix_of(_given().get("staging_key", ""))


def is_undo() -> bool:
    return _given().get("operation") == "undo"


def read_inputs() -> Inputs:
    given = _given()
    operation = given.get("operation", "")
    if operation not in _NEEDED:
        raise UsageError(f"The operation is {operation!r}. Choose one of {', '.join(_NEEDED)}.")
    if missing := [name for name in _NEEDED[operation] if name not in given]:
        raise UsageError(f"The operation {operation} needs {' and '.join(missing)}. Dispatch it again with them.")

    def whole(name: str, least: int) -> int | None:
        if name in given and not (given[name].isdecimal() and int(given[name]) >= least):
            raise UsageError(f"{name} is {given[name]!r}, expected a whole number from {least}. Dispatch again.")
        return int(given[name]) if name in given else None

    return Inputs(
        operation=operation,
        prefix=staging_prefix(),
        reads_sha256="" if operation == "undo" else digest_of(given["reads_sha256"]),
        profile=given.get("profile", DEFAULT_PROFILE),
        columns=given.get("columns"),
        docket=given["pilot_docket"] if operation == "pilot" else None,
        undo_batch=whole("undo_batch", 0) or 0,
        expected_snapshot=whole("expected_snapshot", 1) or 0,
        max_batches=whole("max_batches", 1),
        clear_failure=Clear(whole("undo_batch", 0)) if given.get("clear_failure", "").lower() == "true" else None,
        accept_drift=given.get("accept_drift", "").lower() == "true",
    )
