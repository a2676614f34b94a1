"""The request and the options of each command, with their help.

The flags, Dagster's config, the arguments in Python and the reference's tables are all made from these models. A field
with a description is an option. This module imports next to nothing, so that `--help` is quick.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fill_assets.advice import Advice, Option
from fill_assets.errors import UsageError
from fill_assets.names import nearest
from fill_assets.scope import Scope
from fill_assets.secrecy import redact, without_password

M = TypeVar("M", bound="Options")

BATCH_BYTES, WRITERS, LEAST_MEMORY = 512 << 20, 8, 1_000_000_000
DEFAULT_PROFILE, MAX_RSS_MB, MIN_FREE_GB = "all", 2048, 4.0
POSTGRES = ("postgresql://", "postgres://")
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
DATABASE_FILE_PREFIX = re.compile(r"^(sqlite|duckdb):///")
PARTS = "parts"
"""In place of a staged read: the parts in the work directory."""
SCOPE_COLUMNS = {"docket": "docket_id", "agency": "agency_code"}
"""The short names that a scope may use for columns of the comments table."""
VALUES, ROWS, WRITING, MACHINES = "The values", "The rows and columns", "Writing", "Memory and machines"
ARCHIVE = "Only for the regulations.gov comments"
_MANIFEST = "The ETL's manifest: Parquet, CSV or a key a line. Default: the sandbox's, or a listing of the archive."


class Mode(StrEnum):
    COPY_ON_WRITE = "copy-on-write"
    MERGE_ON_READ = "merge-on-read"


class OnNull(StrEnum):
    KEEP = "keep"
    BLANK = "blank"


class Results(StrEnum):
    KEEP = "keep"
    DISCARD = "discard"


class Shape(StrEnum):
    """The record shapes of attachments_json."""

    S2 = "s2"
    S3 = "s3"
    S4 = "s4"


def _one_or_many(given: Any) -> Any:
    return (given,) if isinstance(given, str) else given


def _names(given: Any) -> Any:
    """Names with commas between them, a list of those, or a mapping from columns to the source's names for them."""
    if isinstance(given, Mapping):
        return [f"{column}={source_name}" for column, source_name in given.items()]
    if not isinstance(given, Iterable) or not all(isinstance(names, str) for names in _one_or_many(given)):
        return given
    return [name.strip() for names in _one_or_many(given) for name in names.split(",") if name.strip()]


def _conditions(given: Any) -> Any:
    """Each as COLUMN=VALUE, or a mapping from columns to a value or to several."""
    if not isinstance(given, Mapping):
        return _one_or_many(given)
    conditions = []
    for column, allowed in given.items():
        values = list(allowed) if isinstance(allowed, list | tuple | set | frozenset | range) else [allowed]
        if not values or any(value is None for value in values):
            raise UsageError(f"where gives {allowed!r} for {column}. Give at least one value, and none that is None.")
        conditions += [f"{column.strip()}={value}" for value in values]
    return conditions


def _bytes(given: Any) -> int:
    try:
        with_unit = re.sub(r"(?i)(?<=\d)\s*([kmgt])$", r"\1B", str(given))
        return int(TypeAdapter(ByteSize).validate_python(with_unit))
    except ValueError:
        raise ValueError("Give a size such as 500000, 60MB or 1GiB") from None


def _memory(given: Any) -> int:
    if (size := _bytes(given)) < LEAST_MEMORY:
        raise ValueError("Give 1GB or more")
    return size


def _path(given: Any) -> Any:
    if isinstance(given, str) and not given.strip():
        raise ValueError("Give a path, or . for the current folder")
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def _moment(given: Any) -> datetime:
    try:
        moment = given if isinstance(given, datetime) else datetime.fromisoformat(str(given).strip())
    except ValueError:
        moment = None
    if moment is None or moment.utcoffset() is None:
        raise ValueError("Give a time with its zone, such as 2026-03-17T09:00Z or 2026-03-17T10:00+01:00")
    return moment


Texts = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Conditions = Annotated[tuple[str, ...], BeforeValidator(_conditions)]
PathText = Annotated[str, BeforeValidator(_path)]
Moment = Annotated[datetime, BeforeValidator(_moment)]
Size = Annotated[int, BeforeValidator(_bytes)]
Memory = Annotated[int, BeforeValidator(_memory)]


@dataclass(frozen=True)
class Shown:
    """How an option appears in `--help`."""

    metavar: str | None = None
    group: str | None = None
    repeatable: bool = False


def option(
    default: Any,
    description: str,
    metavar: str | None = None,
    *,
    group: str | None = None,
    many: bool = False,
    **more: Any,
) -> Any:
    """Declare an option. One that takes `many` values may be given several times."""
    field = Field(default, description=description, **more)
    field.metadata.append(Shown(metavar, group, many))
    return field


@dataclass(frozen=True)
class Declared:
    """One option, as the front ends need it."""

    name: str
    """As in Python and in Dagster's config. Its flag has - for _."""
    field: FieldInfo
    shown: Shown

    @property
    def flag(self) -> str:
        return self.name.replace("_", "-")

    @property
    def default(self) -> Any:
        return None if self.field.is_required() else self.field.default

    @property
    def is_path(self) -> bool:
        return BeforeValidator(_path) in self.field.metadata or PathText in get_args(self.field.annotation)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, defer_build=True)
    GROUP: ClassVar[str | None] = None
    """Where `--help` shows the options that this class itself declares."""

    @classmethod
    def declared(cls) -> list[Declared]:
        found = []
        for name, field in cls.model_fields.items():
            if field.description:
                shown = next(mark for mark in field.metadata if isinstance(mark, Shown))
                owner = next(base for base in cls.__mro__ if name in vars(base).get("__annotations__", ()))
                group = shown.group or vars(owner).get("GROUP")
                found.append(Declared(field.alias or name, field, Shown(shown.metavar, group, shown.repeatable)))
        return found

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From options by their names. None stands for an option that is not given."""
        require_known(given, cls)
        return cls._validated(given)

    @classmethod
    def _validated(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            raise _as_usage_error(error, given) from None

    def as_config(self) -> dict[str, Any]:
        """Those that differ from their defaults, by their names, as plain data."""
        values = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        return {declared.name: values[declared.name] for declared in self.declared() if declared.name in values}

    def as_options(self) -> Iterator[Option]:
        """Those that differ from their defaults, as a command would be given them."""
        values = self.as_config()
        for declared in self.declared():
            if (value := values.get(declared.name)) is None:
                continue
            if declared.shown.repeatable:
                yield from (Option(declared.flag, each) for each in value)
            else:
                yield Option(declared.flag, ",".join(value) if isinstance(value, list) else value)


def _as_usage_error(error: ValidationError, given: Mapping[str, Any]) -> UsageError:
    first = error.errors()[0]
    name = str(first["loc"][0])
    if first["type"] == "missing":
        return UsageError(Advice("Give {}.", Option(name.replace("_", "-"))))
    reason = first["msg"].removeprefix("Value error, ").replace("Input should be", "Give")
    reason = reason.replace("Give greater than or equal to", "Give at least")
    return UsageError(
        Advice("{} cannot be {}. {}.", Option(name.replace("_", "-")), repr(given.get(name))[:80], reason)
    )


def require_known(given: Iterable[str], *models: type[Options]) -> None:
    known = [declared.name for model in models for declared in model.declared()]
    for name in given:
        if name not in known:
            raise UsageError(f"There is no option {name}. {nearest(name, known)}")


def require_no_secret(texts: Iterable[str]) -> None:
    """Refuse a request whose text holds a secret, since that text is stored and shown in many places."""
    for text in texts:
        if (hidden := redact(text)) != text:
            raise UsageError(
                f"{hidden!r} holds a secret, and a request is stored as it is given. Leave the secret out: a function "
                "can read it from the environment. If a variable named here holds no secret, unset it for this command."
            )


def only_of(model: type[M], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that the model declares."""
    return {declared.name: given[declared.name] for declared in model.declared() if declared.name in given}


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().resolve())


class FromFile(Options):
    GROUP = VALUES

    kind: Literal["file"] = "file"
    path: PathText = option(
        ...,
        "A Parquet, CSV, JSON Lines or .xlsx file, or a folder of one kind, here or in a bucket.",
        "PATH",
        alias="from",
    )
    null: Texts = option((), "In a text file: the text that stands for no value.", "TEXT", many=True)
    encoding: str | None = option(None, "The encoding of a text file, such as windows-1252.", "NAME")
    is_of_the_table: bool = False
    """It was saved from a scan of the table that is being filled."""

    def with_full_paths(self) -> Self:
        return self if URL.match(self.path) else self.model_copy(update={"path": _absolute(self.path)})


class FromTable(Options):
    GROUP = VALUES

    kind: Literal["table"] = "table"
    table: str = option(..., "Another table of the catalog, as namespace.name.", "NAME", alias="from_table")


class FromQuery(Options):
    GROUP = VALUES

    kind: Literal["query"] = "query"
    query: str = option(..., "A DuckDB SELECT over tables of the catalog, or @FILE.", "SQL")
    database: PathText | None = option(
        None, "Run the query there instead, read-only: postgresql://..., or a file of SQLite or DuckDB.", "URL"
    )

    def with_full_paths(self) -> Self:
        """A file's query takes the file's place, and the database's password is set aside."""
        query = self.query.strip()
        if query.startswith("@"):
            query = _saved_query(query[1:])
        database = self.database and _database(self.database.strip())
        return self.model_copy(update={"query": query, "database": database})


def _saved_query(path: str) -> str:
    from fill_assets.storage.files import read_typed_text

    return read_typed_text(Path(path).expanduser()).strip()


def _database(given: str) -> str:
    """A URL without its password, or a file's full path. An error never quotes what was given, which may hold one."""
    url = re.sub(r"^(postgres(?:ql)?)\+\w+://", r"\1://", given)  # SQLAlchemy names its driver there.
    if url.startswith(POSTGRES):
        try:
            return without_password(url)
        except ValueError:
            problem = Advice("{} can be read in two ways.", Option("database"))
            raise UsageError(
                problem, "In a password write / as %2F and ? as %3F, and after the host @ as %40."
            ) from None
    path = _absolute(bare := DATABASE_FILE_PREFIX.sub("", given))
    if re.search("[:=@]", bare) and not os.path.isfile(path):
        raise UsageError(
            Advice("{} is neither a file nor a URL of PostgreSQL.", Option("database")),
            "Give postgresql://USER:PASSWORD@HOST/NAME, or the path of a file of SQLite or DuckDB.",
        )
    return path


class FromArchive(Options):
    """The source of a request that names no other. The comments plug-in reads it."""

    GROUP = ARCHIVE

    kind: Literal["archive"] = "archive"
    reads: PathText | None = option(None, "A staged read of the archive, or `parts`. Default: the parts.", "F")
    profile: PathText | None = option(None, "The columns: all (the default), attachments, or a TOML file.", "P")

    def with_full_paths(self) -> Self:
        reads = self.reads if self.reads in (None, PARTS) else _absolute(str(self.reads))
        is_file = self.profile is not None and Path(self.profile).expanduser().is_file()
        return self.model_copy(
            update={"reads": reads, "profile": _absolute(str(self.profile)) if is_file else self.profile}
        )


SOURCES = (FromFile, FromTable, FromQuery, FromArchive)
Source = Annotated[FromFile | FromTable | FromQuery | FromArchive, Field(discriminator="kind")]


class Rows(Options):
    """A scope."""

    GROUP = ROWS

    where: Conditions = option(
        (), "Cover only these rows: any of the values given for a column, in each column.", "COLUMN=VALUE", many=True
    )
    filter: str | None = option(None, "Cover only the rows for which this DuckDB predicate holds.", "SQL")
    docket: str | None = option(None, "Cover this docket only.", "D", group=ARCHIVE)
    agency: str | None = option(None, "Cover this agency only.", "A", group=ARCHIVE)

    @property
    def scope(self) -> Scope:
        named = [(name, value.strip()) for name in SCOPE_COLUMNS if (value := getattr(self, name)) is not None]
        if len(named) > 1:
            raise UsageError(Advice("Both {} and {} are given.", Option("docket"), Option("agency")), "Give one.")
        if named and not named[0][1]:
            raise UsageError(
                Advice("{} is empty.", Option(named[0][0])), "Name one, or leave it out to cover everything."
            )
        return Scope((*named, *Scope.of(self.where).conditions), self.filter)


class Request(Rows):
    """What to fill, from what, and in which rows. Names are as a person typed them."""

    GROUP = ROWS

    source: Source | None = None
    """None where expressions and functions have only the row to go by."""
    set: Texts = option((), "Compute a column in DuckDB's SQL.", '"COLUMN = SQL"', group=VALUES, many=True)
    call: Texts = option(
        (),
        "Compute a column, or A, B from one call, with a Python function.",
        '"COLUMN = MODULE:FUNCTION"',
        group=VALUES,
        many=True,
    )
    key: Names = option(
        (), "What identifies a row; COLUMN=NAME if the source's name differs. Default: the identifier fields.", "A[,B]"
    )
    version: Names = option((), "More columns that must be equal, two NULLs being equal.", "A[,B]")
    columns: Names = option(
        (), "The columns to fill. Default: those that are computed, or else all of the source's.", "A[,B]", many=True
    )
    overwrite: Names = option((), "In these columns, replace an existing value that differs.", "A[,B]", many=True)
    on_null: OnNull | None = option(None, "What a NULL from the source does to a value that is overwritten.")
    add_columns: bool = option(False, "Add each column to fill that the table lacks.")
    name: str | None = option(None, "The fill's name. Default: a made-up one.", "NAME")

    @classmethod
    def declared(cls) -> list[Declared]:
        return [*(declared for source in SOURCES for declared in source.declared()), *super().declared()]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Paths become absolute, so that the request means the same from any folder."""
        require_known(given, cls)
        filled = {name: value for name, value in given.items() if value not in (None, (), [])}
        own = {name: value for name, value in filled.items() if name in cls.model_fields}
        request = cls._validated(own | {"source": _parsed_source(filled)})
        for name in ("columns", "where"):
            if given.get(name) not in (None, (), {}) and not getattr(request, name):
                raise UsageError(Advice("{} is empty.", Option(name)), "Name some, or leave it out to mean all.")
        request._require_consistent()
        require_no_secret(str(given.value) for given in request.as_options() if given.name != "database")
        return request

    def _require_consistent(self) -> None:
        if self.source_names and not isinstance(self.source, FromFile | FromTable | FromQuery):
            raise UsageError(
                Advice("COLUMN=SOURCE_NAME needs {}, {} or {}.", *map(Option, ("from", "from-table", "query"))),
                "Give one, or name the column alone.",
            )
        _ = self.scope

    def as_config(self) -> dict[str, Any]:
        return (self.source.as_config() if self.source else {}) | super().as_config()

    @property
    def key_columns(self) -> list[str]:
        return [_pair(name)[0] for name in self.key]

    @property
    def version_columns(self) -> list[str]:
        return [_pair(name)[0] for name in self.version]

    @property
    def source_names(self) -> dict[str, str]:
        """For a column of the key or the version, the source's name for it, where that is given."""
        return dict(_pair(name) for name in (*self.key, *self.version) if "=" in name)

    def within(self, scope: Scope) -> Self:
        """The same request, for the scope of a partition."""
        if scope == self.scope:
            return self
        if self.scope.is_narrowed:
            raise UsageError(f"The partition is of {scope}, but the config gives {self.scope}. Leave the config's out.")
        where = tuple(f"{name}={value}" for name, value in scope.conditions)
        return self.model_copy(update={"where": where, "filter": scope.filter})


def _parsed_source(given: Mapping[str, Any]) -> Options | None:
    formulas = [name for name in ("set", "call") if name in given]
    kinds = {kind: options for kind in SOURCES if (options := only_of(kind, given))}
    if FromFile in kinds and "from" not in given:
        raise UsageError(
            Advice("{} and {} are for a text file.", Option("null"), Option("encoding")),
            Advice("Name it with {}, or leave them out.", Option("from")),
        )
    if FromQuery in kinds and "query" not in given:
        raise UsageError(Advice("{} only says where {} runs.", Option("database"), Option("query")), "Give a query.")
    named = [next(iter(options)) for options in kinds.values()] + (formulas if FromArchive in kinds else [])
    if len(named) > 1:
        first, second = (Option(name.replace("_", "-")) for name in named[:2])
        remedy = Advice("Choose the columns with {}.", Option("columns")) if "profile" in named else "Give one."
        raise UsageError(Advice("Both {} and {} are given, and a fill has one source.", first, second), remedy)
    for kind, options in kinds.items():
        source = kind.of(options)
        return source if isinstance(source, FromTable) else source.with_full_paths()
    return None if formulas else FromArchive()


def _pair(given: str) -> tuple[str, str]:
    """A column, and the source's name for it."""
    column, equals, source_name = map(str.strip, given.partition("="))
    if equals and not (column and source_name):
        raise UsageError(f"{given!r} is no pairing. Write it as COLUMN=SOURCE_NAME.")
    return column, source_name


class Resources(Options):
    GROUP = MACHINES

    memory: Memory | None = option(None, "The memory to work in, from 1GB up. Default: 2GB.", "SIZE")
    scheduler: str | None = option(None, "Do the work on this Dask scheduler's cluster.", "URL")


class PrepareOptions(Resources):
    GROUP = ROWS

    again: bool = option(False, "Change cells once more that a fill such as price * 100 has changed.")
    recurring: bool = option(
        False, "Refuse a finished fill that cannot go on for the rows that came since. A job has it on."
    )
    results: Results | None = option(
        None, "Keep or discard the checkpointed results of a function that may have changed.", group=VALUES
    )
    module_dir: PathText | None = option(
        None,
        "The folder in which a function's module is looked for first. Default: the current one.",
        "D",
        group=VALUES,
    )


class ArchiveOptions(Options):
    """How the archive is planned, for a command that reads it first."""

    GROUP = ARCHIVE

    manifest: PathText | None = option(None, _MANIFEST, "M")
    shape: Shape | None = option(None, "The record shape of attachments_json. Default: the chosen one, or s3.")


class ReadAndPrepareOptions(PrepareOptions, ArchiveOptions):
    """Those of a prepare that reads the archive first, if that is its source."""


class BuildOptions(Resources):
    GROUP = WRITING

    mode: Mode | None = option(
        None, "copy-on-write writes no delete file. Default: what the table's readers are known to read.", "MODE"
    )
    batch_bytes: Size = option(BATCH_BYTES, "The most bytes of data files in one batch, such as 60MB.", "SIZE", ge=1)
    by_file: bool | None = option(
        None, "Turn it off for all or nothing: one commit for the whole fill. Default: as the fill began, or on."
    )
    copy_in_store: bool = option(False, "Have S3 or R2 copy the bytes that do not change.")
    accept_drift: bool = option(False, "Write although the check no_drift failed.")
    writers: int = option(WRITERS, "The most files written at once.", "N", ge=1)

    @property
    def batch_limit(self) -> int | None:
        """The most bytes in a batch. None makes the whole fill one batch."""
        return None if self.by_file is False else self.batch_bytes


class ReconcileOptions(Options):
    GROUP = WRITING

    clear_failure: bool = option(False, "Close failed batches, and go on.")
    batch: int | None = option(None, "When failures are cleared: the one batch to close.", "N", ge=0)
    prepare: str | None = option(None, "That batch's prepare, if several have it.", "ID")


class CommitOptions(ReconcileOptions, BuildOptions):
    GROUP = WRITING

    max_batches: int | None = option(None, "Stop after this many batches.", "N", ge=1)
    build_only: bool = option(False, "Build and verify, and commit no rows. Only adding a column needs the lock.")
    strict: bool = option(False, "Stop at any other writer's commit.")
    audit: bool = option(False, "Audit the fill's batches once they are committed.")

    def model_post_init(self, _: Any) -> None:
        if not self.clear_failure and (self.batch is not None or self.prepare):
            chosen = Option("prepare" if self.prepare else "batch")
            raise UsageError(Advice("{} only says what {} clears.", chosen, Option("clear-failure")), "Leave it out.")


class OfAFill(Options):
    fill: str | None = option(None, "Refuse any prepare but that of this fill.", "NAME")


class WriteOptions(CommitOptions, OfAFill):
    pass


class PreviewOptions(BuildOptions, OfAFill):
    branch: str = option("preview", "The branch to make. It stays until the fill is written, or --drop.", "NAME")
    drop: bool = option(False, "Remove that branch instead.")


class RunOptions(CommitOptions, ReadAndPrepareOptions):
    GROUP = WRITING

    dry_run: bool = option(False, "Only forecast. A function is called for a sample, and nothing is committed.")
    preview: str | None = option(None, "Commit the fill only to a branch of this name.", "NAME")

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        for flag in ("dry-run", "build-only", "max-batches"):
            if self.preview is not None and getattr(self, flag.replace("-", "_")):
                both = Advice("{} commits the whole fill to a branch, unlike {}.", Option("preview"), Option(flag))
                raise UsageError(both, "Give one.")


class UndoOptions(Resources):
    fill: str | None = option(None, "The fill to take back, newest batch first.", "NAME")
    since: Moment | None = option(None, "Take back only its runs from this time on, as 2026-03-17T09:00Z.", "TIME")
    batch: int | None = option(None, "In place of a fill: the one batch to take back.", "N", ge=0)
    expected_snapshot: int | None = option(
        None, "The snapshot that the table must be at. A batch needs it, as does a table with a lock.", "SNAPSHOT"
    )
    prepare: str | None = option(None, "The batch's prepare, if several have it.", "ID")
    skip_changed: bool = option(False, "Undo the rows that are known and unchanged, and list the others in a file.")
    mode: Mode | None = option(None, "copy-on-write writes no delete file. Default: as the fill was written.", "MODE")
    copy_in_store: bool | None = option(
        None, "Have S3 or R2 copy the bytes that do not change. Default: as the fill was written."
    )
    writers: int = option(WRITERS, "The most files written at once.", "N", ge=1)

    def model_post_init(self, _: Any) -> None:
        if self.since and not self.fill:
            raise UsageError(Advice("{} chooses among the runs of a fill. Give {}.", Option("since"), Option("fill")))


class AuditOptions(Resources):
    fill: str | None = option(None, "Audit only this fill.", "NAME")
    prepare: str | None = option(None, "Audit only this prepare.", "ID")


class PlanOptions(Options):
    manifest: PathText | None = option(None, _MANIFEST, "M")
    docket: str | None = option(None, "Plan this docket only.", "D")
    agency: str | None = option(None, "Plan this agency only.", "A")


class ReadOptions(Options):
    shard: int = option(0, "Read only this shard, from 0.", "I", ge=0)
    shards: int = option(1, "How many shards share the chunks.", "N", ge=1)
    shape: Shape | None = option(None, "Read only the chunks of this record shape.")
    max_rss_mb: int = option(MAX_RSS_MB, "Stop when a process holds more memory.", "MB", ge=0)
    min_free_gb: float = option(MIN_FREE_GB, "Stop when the disk has less free.", "GB", ge=0)
    scheduler: str | None = option(None, "Do the work on this Dask scheduler's cluster.", "URL")


class StageOptions(Options):
    out: PathText | None = option(None, "The folder for reads.parquet. Default: one in the work directory.", "D")
    profile: PathText | None = option(None, "The columns: all (the default), attachments, or a TOML file.", "P")


class AttributesOptions(Options):
    exclusions: PathText | None = option(None, "A file of reviewed exclusions. Default: the ETL's two.", "F")


def request_and(model: type[M], given: Mapping[str, Any]) -> tuple[Request, M]:
    """Split the options of a command that takes a request."""
    require_known(given, Request, model)
    return Request.of(only_of(Request, given)), model.of(only_of(model, given))
