"""The launchpad's fields. Each has the name of its flag, with _ for -."""

from typing import Any

import dagster as dg

from fill_assets.advice import Advice, Option
from fill_assets.comments import defaults
from fill_assets.comments.record.shapes import SHAPES
from fill_assets.engine import options
from fill_assets.errors import UsageError

_LEAST = {"shard": 0, "shards": 1, "max_rss_mb": 0, "batch_bytes": 1, "max_batches": 1, "writers": 1, "batch": 0}
_SHAPE = dg.Enum(f"OneOf_{'_'.join(SHAPES)}", [dg.EnumValue(shape) for shape in SHAPES])
"""The launchpad's error gives only the type's name."""


def require_in_range(stated: dict[str, Any]) -> None:
    """A step checks this itself: if a config type refuses a value, the launchpad shows a server's error."""
    for name, least in _LEAST.items():
        if stated.get(name, least) < least:
            raise UsageError(Advice("{} takes a whole number from {} up.", Option(name.replace("_", "-")), least))


def _optional(description: str, kind: Any = dg.StringSource) -> dg.Field:
    return dg.Field(dg.Noneable(kind), is_required=False, description=description)


def _several(description: str) -> dg.Field:
    return _optional(f"{description} One, or a list.", dg.ScalarUnion(str, [str]))


def _with(default: object, description: str, kind: Any = bool) -> dg.Field:
    return dg.Field(kind, default_value=default, description=description)


_MODE = _optional(
    "copy-on-write writes no delete file, and merge-on-read may. Default: what the table's readers are known to read.",
    dg.Enum("CopyOnWrite_or_MergeOnRead", [dg.EnumValue(mode.value, mode) for mode in options.Mode]),
)
_SCHEDULER = _optional("Do the work on this Dask scheduler's cluster.")
_MEMORY = _optional("The memory to work in, such as 8GB. Default: 2GB.")
_PREPARE_ID = _optional("The batch's prepare, if several have it.")
_NARROWED = {"docket": _optional("Cover this docket only."), "agency": _optional("Cover this agency only.")}

PLAN = {"manifest": _optional("The ETL's manifest. Default: the sandbox's, or a listing of the archive."), **_NARROWED}
READ = {
    "shard": _with(0, "Read only this shard, from 0.", int),
    "shards": _with(1, "How many shards share the chunks.", int),
    "shape": _optional("Read only the chunks of this record shape.", _SHAPE),
    "max_rss_mb": _with(defaults.MAX_RSS_MB, "Stop when a process holds more memory.", int),
    "min_free_gb": _with(options.MIN_FREE_GB, "Stop when the disk has less free.", float),
    "scheduler": _SCHEDULER,
}
STAGE = {"out": _optional("The folder for reads.parquet."), "profile": _optional("Default: the partition's.")}
ATTRIBUTES = {"exclusions": _optional("A file of reviewed exclusions. Default: the ETL's two.")}
PREPARE = {
    "from": _optional("A Parquet, CSV, TSV, JSON Lines or .xlsx file, or a folder of one kind, here or in a bucket."),
    "set": _several("COLUMN = EXPRESSION, in DuckDB's SQL."),
    "from_table": _optional("Another table of the catalog, as namespace.name."),
    "call": _several("COLUMN = MODULE:FUNCTION, in Python."),
    "null": _several("In a text file: the text that stands for no value."),
    "encoding": _optional("The encoding of a text file, such as windows-1252."),
    "table": _optional("The table, as namespace.name."),
    "catalog": _optional("A catalog in pyiceberg's configuration."),
    "key": _several("The columns that identify a row. Default: the table's identifier fields."),
    "version": _several("More columns that must be equal."),
    "columns": _several("The columns to fill. Default: all that the source has."),
    "overwrite": _several("The columns in which a differing value is replaced too."),
    "on_null": _optional("keep or blank: what a NULL from the source does to a value that is overwritten."),
    "results": _optional("keep or discard: the checkpointed results of a function that may have changed."),
    "where": _several("COLUMN=VALUE: cover these rows only."),
    "filter": _optional("Cover only the rows for which this DuckDB predicate holds."),
    "add_columns": _with(False, "Add each column to fill that the table lacks."),
    "name": _optional("The fill's name. Default: a made-up one."),
    "again": _with(False, "Change cells once more that a fill such as price * 100 has changed."),
    "reads": _optional("From the archive: a staged read, or `parts`. Default: the profile's, or else the parts."),
    "profile": _optional("From the archive: all, attachments, or a TOML file."),
    **_NARROWED,
    "memory": _MEMORY,
    "scheduler": _SCHEDULER,
}
GATHER_AND_PREPARE = {
    **PREPARE,
    **PLAN,
    "shape": _optional("From the archive: the record shape. Default: the chosen one, or s3.", _SHAPE),
}
WRITE = {
    "fill": _optional("Refuse any prepare but that of this fill."),
    "accept_drift": _with(False, "Write although the check no_drift failed."),
    "batch_bytes": _with(options.BATCH_BYTES, "The most bytes of data files in one batch.", int),
    "mode": _MODE,
    "copy_in_store": _with(False, "Have S3 or R2 copy the bytes that do not change."),
    "by_file": _with(True, "If false, the whole fill is one batch."),
    "build_only": _with(False, "Build and verify, with no lock and no commit."),
    "strict": _with(False, "Stop at any other writer's commit."),
    "max_batches": _optional("Stop after this many batches.", int),
    "writers": _with(options.WRITERS, "The most files written at once.", int),
    "memory": _MEMORY,
    "scheduler": _SCHEDULER,
    "clear_failure": _with(False, "Close failed batches, and go on."),
    "batch": _optional("With clear_failure: the one batch to close.", int),
    "prepare": _PREPARE_ID,
    "every_batch": _with(False, "Write every batch that is left, whichever partitions are chosen."),
    "staging_prefix": _optional(
        "Pre-images that are not on this machine are confirmed under this prefix of the bucket."
    ),
}
PREVIEW = {
    "branch": _with("preview", "The branch to make. It expires by itself.", str),
    "drop": _with(False, "Remove that branch instead."),
    **{name: WRITE[name] for name in ("fill", *options.OF_A_BUILD)},
}
WRITE_AND_AUDIT = WRITE | {"audit": _with(True, "Audit the fill's batches once they are committed.")}
UNDO = {
    "fill": _with("", "The name of the fill to take back.", dg.Noneable(dg.StringSource)),
    "batch": _optional("In place of a fill: the one batch to take back.", int),
    "expected_snapshot": _optional(
        "The table's snapshot id, in quotes: the UI would round it. A batch needs it, as does a table with a lock."
    ),
    "prepare": _PREPARE_ID,
    "skip_changed": _with(False, "Undo the rows that are known and unchanged, and list the others in a file."),
    "mode": _MODE,
    "memory": _MEMORY,
}
AUDIT = {
    "fill": _optional("Audit only this fill."),
    "prepare": _optional("Audit only this prepare."),
    "memory": _MEMORY,
    "scheduler": _SCHEDULER,
}
