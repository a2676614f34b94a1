"""The defaults of the archive's options. It imports nothing, so `--help` is quick."""

MAX_RSS_MB = 2048
SANDBOX_COMMENTS = 3_000
PROFILE = "all"
