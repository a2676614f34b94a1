"""The chunks of the stored plans, and the part and list of unreadable keys that each is read into."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec
import pyarrow as pa

from fill_assets.advice import Advice, Command
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.record.shapes import CURRENT_SHAPE
from fill_assets.errors import Refused
from fill_assets.parquet import stored
from fill_assets.scope import as_segment
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import decode_record, encode_record, read_record, write_bytes, write_record
from fill_assets.storage.formats import Damaged, Format

T = TypeVar("T")
CHUNK_KEYS = 20_000
SCOPES_PROPERTY = "scopes"
PLAN = Format(1, Advice("Delete it and run {} again.", Command("plan")))
PART = Format(1, Advice("Run {}, which reads its chunk again.", Command("read")))


class DamagedPart(Damaged):
    """The part has been set aside, so its chunk counts as unread."""


@dataclass(frozen=True)
class UnreadableKey:
    FORMAT: ClassVar[Format] = Format(1, Advice("Delete it with its chunk's part, and run {} again.", Command("read")))

    key: str
    reason: str


@dataclass(frozen=True)
class _LastPlanned:
    FORMAT: ClassVar[Format] = PLAN

    shape: str


@dataclass(frozen=True)
class Chunk:
    """One row group of a plan. Its keys are sorted."""

    work: WorkDir
    plan: str
    group: int
    agency: str
    number: int
    size: int
    first_key: str
    last_key: str

    @property
    def shape(self) -> str:
        return self.plan.partition("-")[2]

    @property
    def name(self) -> str:
        return f"{as_segment(self.agency)}-{self.plan}-{self.number:05d}"

    @property
    def part(self) -> Path:
        return self.work.parts / f"agency={as_segment(self.agency)}" / f"{self.plan}-{self.number:05d}.parquet"

    def keys(self) -> list[str]:
        with stored.opened(self.work.plans / f"{self.plan}.parquet", PLAN) as plan:
            return list(plan.read_row_group(self.group, ["key"])["key"].to_pylist())

    def rows(self) -> int:
        with _set_aside_if_damaged(self.part):
            return int(stored.footer(self.part, PART).num_rows)

    def unreadable(self) -> list[UnreadableKey]:
        path = self._unreadable_path
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [decode_record(line, UnreadableKey, path) for line in lines]

    def store(self, part: bytes, unreadable: list[UnreadableKey]) -> None:
        """The part goes last: it is what marks the chunk as read."""
        if unreadable:
            write_bytes(self._unreadable_path, b"".join(encode_record(entry) + b"\n" for entry in unreadable))
        else:
            self._unreadable_path.unlink(missing_ok=True)
        write_bytes(self.part, part)
        self.part.with_suffix(".damaged").unlink(missing_ok=True)

    @property
    def _unreadable_path(self) -> Path:
        return self.work.unreadable / f"{self.name}.jsonl"


def read_part(path: Path, columns: list[str] | None = None) -> pa.Table:
    with _set_aside_if_damaged(path):
        return stored.read(path, PART, columns)


@contextmanager
def _set_aside_if_damaged(part: Path) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        with suppress(FileNotFoundError):
            part.replace(part.with_suffix(".damaged"))
        raise DamagedPart(str(error)) from None


def plan_files(work: WorkDir, shape: str = "*") -> list[Path]:
    return sorted(work.plans.glob(f"{'[0-9a-f]' * 16}-{shape}.parquet"))


def chunks_of(work: WorkDir, shape: str = "*") -> list[Chunk]:
    """Every chunk planned in a shape (in any, by default), from the plans' footers alone."""
    chunks = []
    for path in plan_files(work, shape):
        footer = stored.footer(path, PLAN)
        for index in range(footer.num_row_groups):
            group = footer.row_group(index)
            key, agency, number = (group.column(column).statistics for column in range(3))
            chunks.append(Chunk(work, path.stem, index, agency.min, number.min, group.num_rows, key.min, key.max))
    return chunks


def json_property(path: Path, kind: Format, name: str, of_type: type[T]) -> T | None:
    """A value that a file keeps as JSON in its footer."""
    with stored.opened(path, kind) as file:
        text = stored.key_value(file, name)
    try:
        return msgspec.json.decode(text, type=of_type) if text else None
    except msgspec.DecodeError as error:
        raise kind.damaged(path, str(error)) from None


def scopes_of(path: Path, kind: Format) -> frozenset[PlanScope]:
    """What a plan or a staged read covers. One that does not say is taken to cover everything."""
    scopes = json_property(path, kind, SCOPES_PROPERTY, frozenset[PlanScope])
    return frozenset([PlanScope()]) if scopes is None else scopes


def scopes_property(scopes: Iterable[PlanScope]) -> dict[str, str]:
    return {SCOPES_PROPERTY: msgspec.json.encode(sorted(scopes)).decode()}


def planned_scopes(work: WorkDir, shape: str) -> frozenset[PlanScope]:
    return frozenset(scope for path in plan_files(work, shape) for scope in scopes_of(path, PLAN))


def planned_shapes(work: WorkDir) -> list[str]:
    return sorted({path.stem.partition("-")[2] for path in plan_files(work)})


def last_shape(work: WorkDir) -> str | None:
    """The shape that is chosen for the steps after a plan, if one is."""
    path = work.plans / "last.json"
    return read_record(path, _LastPlanned).shape if path.exists() else None


def set_last_shape(work: WorkDir, shape: str | None) -> None:
    if shape is None:
        (work.plans / "last.json").unlink(missing_ok=True)
    elif last_shape(work) != shape:
        write_record(work.plans / "last.json", _LastPlanned(shape))


def unchosen(work: WorkDir) -> Advice | None:
    """What to say where there are plans, and the shape to go on in is open."""
    if last_shape(work) or not (shapes := planned_shapes(work)):
        return None
    return Advice(
        "No record shape is chosen among those planned ({}). Run {} and give it the shape that the ETL writes.",
        ", ".join(shapes),
        Command("plan"),
    )


def shape_to_plan(work: WorkDir) -> str:
    """For a command that plans and is given no shape."""
    return require_shape(work) if plan_files(work) else CURRENT_SHAPE


def require_shape(work: WorkDir) -> str:
    if question := unchosen(work):
        raise Refused(question)
    if (shape := last_shape(work)) is None:
        fetched = Command.of("prepare", reads=work.fetched_reads)
        hint = Advice(", or {}", fetched) if work.fetched_reads.exists() else ""
        raise Refused(f"Nothing is planned in {work.root}.", Advice("Run {} first{}.", Command("plan"), hint))
    return shape


def read_chunks(work: WorkDir, shape: str | None = None) -> list[Chunk]:
    """The chunks of a shape, all of them read: an unread copy could be the one that disagrees."""
    shape = shape or require_shape(work)
    chunks = chunks_of(work, shape)
    if not chunks:
        raise Refused(f"Nothing is planned in shape {shape}.", Advice("Run {} first.", Command.of("plan", shape=shape)))
    if unread := [chunk for chunk in chunks if not chunk.part.exists()]:
        raise Refused(
            f"{len(unread)} of {len(chunks)} planned chunks are unread, such as {unread[0].name}.",
            Advice("Run {} until it exits 0.", Command("read")),
        )
    return chunks
