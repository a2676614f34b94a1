"""The options that the CLI and the Dagster config share. It imports next to nothing, so `--help` is quick."""

from enum import StrEnum

BATCH_BYTES = 512 << 20
WRITERS = 8
MIN_FREE_GB = 4.0
SWEEP_DAYS = 7.0
OF_A_BUILD = ("mode", "batch_bytes", "by_file", "copy_in_store", "accept_drift", "writers", "memory", "scheduler")
"""The options of a write that a preview has too."""


class OnNull(StrEnum):
    """What a NULL from the source does to an existing value, in a column that is overwritten."""

    KEEP = "keep"
    BLANK = "blank"


class Results(StrEnum):
    """What becomes of a function's checkpointed results when the function may have changed."""

    KEEP = "keep"
    DISCARD = "discard"


class Mode(StrEnum):
    COPY_ON_WRITE = "copy-on-write"
    MERGE_ON_READ = "merge-on-read"
