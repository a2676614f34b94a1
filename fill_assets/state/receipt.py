"""prepare.json, and where the files of the current and of earlier prepares are.

In a folder and in a bucket alike, each prepare has its files in `fill/prepares/<prepare id>/`, and `fill/prepare.json`
is a copy of the current receipt.
"""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from fill_assets.advice import Advice, Command
from fill_assets.errors import Refused
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import FromFile, Mode, Request
from fill_assets.scope import Conditions, Scope
from fill_assets.state import migrations
from fill_assets.state.journal import Journal
from fill_assets.state.spec import FillSpec
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import encode_record, read_record, sync, whole_file
from fill_assets.storage.formats import Damaged, Format

RECEIPT, _LAST_ASKED = "prepare.json", "last-asked.json"
OUTPUTS = ("fill.parquet", "files.parquet", "conflicts.parquet", "refusals.parquet", "drift.parquet")
FILL, FILES, CONFLICTS, REFUSALS, DRIFT = OUTPUTS
UNMATCHED = "unmatched.parquet"
"""Only a prepare that warned of unmatched keys has it."""
ALL_OUTPUTS = (*OUTPUTS, UNMATCHED)
PREPARE_AGAIN = Advice("Run {} again, with the options that it had.", Command("prepare"))
START_ANEW = Advice(
    "This fill would change its own results again, so take it back with {}, and start it anew.", Command("undo")
)
FILL_FORMAT, FILES_FORMAT = Format(2, PREPARE_AGAIN), Format(4, PREPARE_AGAIN)
CONFLICTS_FORMAT, REFUSALS_FORMAT = Format(1, PREPARE_AGAIN), Format(2, PREPARE_AGAIN)
DRIFT_FORMAT = UNMATCHED_FORMAT = Format(1, PREPARE_AGAIN)


@dataclass(frozen=True)
class Receipt:
    """What was asked, and counts. A column whose count is 0 is left out."""

    FORMAT: ClassVar[Format] = Format(4, PREPARE_AGAIN, sealed=True, upgrade=migrations.receipt)

    prepare_id: str
    request: Request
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
    blanked_by_column: dict[str, int] = field(default_factory=dict)
    """Those of the replaced cells that become NULL."""
    partly_blanked_by_column: dict[str, int] = field(default_factory=dict)
    """Those of the replaced structs that lose the value of a field."""
    null_keys: int = 0
    values_unmatched: int | None = None
    key: tuple[str, ...] = ()
    version: tuple[str, ...] = ()
    overwrite: tuple[str, ...] = ()
    where: Conditions = ()
    catalog: str | None = None
    """`Catalog.label`."""
    default_mode: Mode | None = None
    """The mode that its source asks for, if it does."""
    fill: str | None = None
    """The name of its fill. This and the next two are None before format 3."""
    started_at: str | None = None
    request_digest: str | None = None
    reading: str = ""
    """The digest of the source rows, and of how they are read."""
    repeatable: bool = True
    """It is idempotent: applied to its own results, it would change nothing more."""
    formula_digests: list[str] = field(default_factory=list)
    again: bool = False
    continues: str | None = None
    """The earlier prepare whose changes this one brings to rows that have moved."""
    filter: str | None = None
    fields: tuple[tuple[str, ...], ...] = ()
    added: tuple[tuple[str, ...], ...] = ()
    planned_schema: str | None = None
    formula_reads: dict[str, list[str]] = field(default_factory=dict)
    """For each column with a formula that reads the row, the columns that it reads."""
    reads_snapshot: int | None = None
    """Of a source that is a table."""
    reads_snapshots: dict[str, int | None] = field(default_factory=dict)
    """Of each table that a query reads."""
    basis: str | None = None
    """`Coverage.basis`, if a later run of its named fill can build on it."""
    since: int | None = None
    """The snapshot that an earlier run had covered, if this prepare builds on that."""
    rows_not_read: int = 0
    """The live rows that are covered, or in a file with no NULL to fill. A narrowed scope's count leaves them out."""
    tries_again: bool = False
    """A function is to be called again for some of its rows, even if the table does not change."""

    @property
    def fill_name(self) -> str:
        return self.fill or self.prepare_id

    @property
    def conflicts(self) -> int:
        return sum(self.conflicted_versions_by_column.values())

    @property
    def refusals(self) -> int:
        return sum(self.refused_not_additive_by_column.values()) + sum(self.refused_wrong_type_by_column.values())

    @property
    def replaced(self) -> int:
        return sum(self.replaced_by_column.values())

    @property
    def fingerprint(self) -> str | None:
        """The digests of the request and of its source."""
        return self.request_digest and self.request_digest + self.reading

    @property
    def is_idempotent(self) -> bool:
        return self.repeatable

    @property
    def erased(self) -> set[str]:
        """The columns in which the fill blanks values."""
        return {*self.blanked_by_column, *self.partly_blanked_by_column}

    @property
    def way_on(self) -> Advice:
        """What to do when this prepare can be written no further."""
        return PREPARE_AGAIN if self.repeatable else START_ANEW

    def way_past_rivals(self, batches: Iterable[Batch]) -> Advice:
        """What to do when other writers have moved its rows, and its batches are these."""
        has_begun = any(batch.commit or batch.pending for batch in batches)
        return self.way_on if has_begun and not self.key else PREPARE_AGAIN

    @property
    def spec(self) -> FillSpec:
        return FillSpec(
            self.key,
            self.version,
            tuple(self.columns),
            self.overwrite,
            self.where,
            self.filter,
            self.fields,
            self.added,
            self.planned_schema,
        )

    def view(self, state: TableState) -> TableState:
        """The table in the columns that this prepare saw and planned."""
        return self.spec.view(state.in_schema(self.schema_id))

    def limit_of_undo(self, state: TableState) -> str | None:
        if state.is_v3 or (self.key and not (self.duplicate_ids or self.null_keys)):
            return None
        rows = "rows whose key is repeated or NULL" if self.key else "rows, since the fill has no key"
        has_another_key = set(state.schema.identifier_field_names()) not in (set(), set(self.key))
        rewritten = "changed or moved them," if has_another_key else "changed them, or has moved them"
        expired = "the fill's snapshots have expired"
        return f"Once another writer has {rewritten} and {expired}, an undo cannot find the {rows}."

    @property
    def extent(self) -> str:
        return self.shown(Scope.from_key(self.scope))

    def shown(self, scope: Scope) -> str:
        """A scope that names an erased column may quote the very values that are blanked."""
        roots = sorted(set(map(self.spec.root_of, self.erased)))
        named = [name for name in roots if name.casefold() in str(scope).casefold() and scope.is_narrowed]
        return f"some rows, by {', '.join(named)}" if named else str(scope)


@dataclass(frozen=True)
class Prepared:
    """A receipt and the folder that holds its files."""

    receipt: Receipt
    folder: Path
    work: WorkDir

    def file(self, name: str) -> Path:
        """One of OUTPUTS, to be read. It is fetched if it is only in the bucket."""
        return self.work.fetch(self.folder / name)

    @property
    def is_current(self) -> bool:
        latest = whole_current(self.work)
        return latest is not None and latest.receipt.prepare_id == self.receipt.prepare_id

    def has(self, name: str) -> bool:
        return self.work.holds(self.folder / name)


@dataclass(frozen=True)
class LastAsked:
    """Whether the prepare that was asked for last has ended. If not, the current one is not what its user meant."""

    FORMAT: ClassVar[Format] = Format(1, PREPARE_AGAIN)

    ended: bool
    table: str | None = None
    """That of a prepare which has not ended. In a new work directory, nothing else tells what it is for."""

    def save(self, work: WorkDir) -> None:
        work.write(work.fill / _LAST_ASKED, encode_record(self))

    @classmethod
    def load(cls, work: WorkDir) -> "LastAsked":
        return read_record(path, cls) if (path := work.fill / _LAST_ASKED).exists() else cls(ended=True)


def saved_source(work: WorkDir, request: Request) -> Path | None:
    """The file in which a program's values were saved, if they are the request's source."""
    if isinstance(request.source, FromFile) and (path := Path(request.source.path)).parent == work.saved_values:
        return path
    return None


def current(work: WorkDir) -> Prepared | None:
    return _prepared(work, path) if (path := work.fill / RECEIPT).exists() else None


def _prepared(work: WorkDir, path: Path) -> Prepared:
    """Up to release 0.3 the current prepare lay in `fill/` itself, as it still does in a runner's artifact."""
    receipt = read_record(path, Receipt)
    folder = work.prepares / receipt.prepare_id
    return Prepared(receipt, folder if (folder / RECEIPT).exists() else work.fill, work)


def whole_current(work: WorkDir) -> Prepared | None:
    """For a step that can do without the receipt, and must not be stopped by damage to it."""
    with suppress(Damaged):
        return current(work)
    return None


def require_current(work: WorkDir) -> Prepared:
    if (prepared := current(work)) is None:
        raise Refused(f"Nothing is prepared in {work.location}.", Advice("Run {} first.", Command("prepare")))
    return prepared


def all_prepared(work: WorkDir) -> dict[str, Prepared]:
    """Every prepare whose receipt is here and whole, oldest first."""
    found = []
    for path in (*work.prepares.glob(f"*/{RECEIPT}"), *work.fill.glob(RECEIPT)):
        with suppress(Damaged):
            found.append(_prepared(work, path))
    return {p.receipt.prepare_id: p for p in sorted(found, key=lambda p: p.receipt.prepared_at)}


def store(work: WorkDir, scratch: Path, receipt: Receipt) -> Prepared:
    """The receipt goes first, so that a crash leaves no values that belong to no fill."""
    folder = work.prepares / receipt.prepare_id
    work.write(folder / RECEIPT, encode_record(receipt, indented=True))
    for name in ALL_OUTPUTS:
        if (scratch / name).exists():
            sync(scratch / name)
            work.keep((scratch / name).replace(folder / name))
    sync(folder)
    work.write(Journal(work, receipt.prepare_id).path, b"")
    return Prepared(receipt, folder, work)


def make_current(prepared: Prepared) -> None:
    """The files of the prepare whose place it takes are kept only if a batch was built of them."""
    work, earlier = prepared.work, whole_current(prepared.work)
    if earlier and earlier.folder == work.fill:
        earlier = _moved_to_its_folder(earlier)
    for name in ALL_OUTPUTS:
        (work.fill / name).unlink(missing_ok=True)
    work.write(work.fill / RECEIPT, (prepared.folder / RECEIPT).read_bytes())
    for name in ALL_OUTPUTS:
        with suppress(OSError):  # The links are for people's scripts, and some file systems have none.
            (work.fill / name).hardlink_to(prepared.folder / name)
    if earlier and not any(line.state == "built" for line in Journal(work, earlier.receipt.prepare_id).lines()):
        work.remove(*(earlier.folder / name for name in ALL_OUTPUTS))


def _moved_to_its_folder(prepared: Prepared) -> Prepared:
    """For a prepare that lies in `fill/` itself. Its receipt goes last, since that says where its files are."""
    work, folder = prepared.work, prepared.work.prepares / prepared.receipt.prepare_id
    for name in (*ALL_OUTPUTS, RECEIPT):
        if (work.fill / name).exists():
            with whole_file(folder / name) as scratch:
                shutil.copyfile(work.fill / name, scratch)
    return Prepared(prepared.receipt, folder, work)
