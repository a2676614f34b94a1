"""prepare.json, and where the files of the current and of earlier prepares are."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from resources.errors import Refused
from resources.files import read_record
from resources.formats import Damaged, Format
from resources.workdir import WorkDir

RECEIPT = "prepare.json"
OUTPUTS = ("fill.parquet", "files.parquet", "conflicts.parquet", "refusals.parquet", "drift.parquet")
FILL, FILES, CONFLICTS, REFUSALS, DRIFT = OUTPUTS
PREPARE_AGAIN = "Run `fill-comment-fields prepare` again."
FILL_FORMAT, FILES_FORMAT = Format(1, PREPARE_AGAIN), Format(2, PREPARE_AGAIN)
CONFLICTS_FORMAT, REFUSALS_FORMAT = Format(1, PREPARE_AGAIN), Format(1, PREPARE_AGAIN)
DRIFT_FORMAT = Format(1, PREPARE_AGAIN)


@dataclass(frozen=True)
class Receipt:
    """Counts only. A column whose count is 0 is left out."""

    FORMAT: ClassVar[Format] = Format(2, PREPARE_AGAIN, sealed=True)

    prepare_id: str
    fill_sha256: str
    table: str
    table_uuid: str
    schema_id: int
    snapshot: int
    scope: str
    reads: str
    reads_sha256: str | None
    profile: str
    columns: list[str]
    table_rows: int
    catalog_rows: int
    unread: int
    other_version_only: int
    duplicate_ids: int
    rows_to_fill: int
    cells_by_column: dict[str, int]
    replaced_by_column: dict[str, int]
    refused_not_additive_by_column: dict[str, int]
    refused_wrong_type_by_column: dict[str, int]
    conflicted_versions_by_column: dict[str, int]
    held_mismatches_by_column: dict[str, int]
    held_rows_sampled: int
    files: int
    prepared_at: str
    shape: str | None = None
    held_compared_by_column: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Prepared:
    """A receipt and the folder that holds its files."""

    receipt: Receipt
    folder: Path


def kept_folder(work: WorkDir) -> Path:
    return work.fill / "prepares"


def current(work: WorkDir) -> Prepared | None:
    path = work.fill / RECEIPT
    return Prepared(read_record(path, Receipt), work.fill) if path.exists() else None


def require_current(work: WorkDir) -> Prepared:
    if (prepared := current(work)) is None:
        raise Refused(f"Nothing is prepared in {work.root}. Run `fill-comment-fields prepare` first.")
    return prepared


def all_prepared(work: WorkDir) -> dict[str, Prepared]:
    """Every prepare whose receipt is here and whole, oldest first."""
    found = []
    for path in (*kept_folder(work).glob(f"*/{RECEIPT}"), *work.fill.glob(RECEIPT)):
        with suppress(Damaged):
            found.append(Prepared(read_record(path, Receipt), path.parent))
    return {p.receipt.prepare_id: p for p in sorted(found, key=lambda p: p.receipt.prepared_at)}
