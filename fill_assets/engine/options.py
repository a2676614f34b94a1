"""The defaults of the options that the CLI and the Dagster config share. It imports nothing, so `--help` is quick."""

BATCH_BYTES = 512 << 20
WRITERS = 8
MIN_FREE_GB = 4.0
SWEEP_DAYS = 7.0
