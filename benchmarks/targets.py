"""The targets, as ratios within one run."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from benchmarks import batches_suite, cluster_suite, compactor_suite, job_suite, repeats_suite, size_suite
from benchmarks.formats_suite import EQUALITY, MERGE, RUN, V2, V3
from benchmarks.measure import Measured
from benchmarks.scaling_suite import FEW_FILES, MANY_FILES
from benchmarks.store_suite import UNDO, label
from benchmarks.waiting_suite import IDEAL, WHOLE
from fill_assets.comments.read.chunks import CHUNK_KEYS

TENTH, LONG_BODIES, TINY = ", a tenth", ", long bodies", ", upsert's size"


class _Over(float):
    """A figure that would be larger, had its command not been stopped."""


def judge(
    results: dict[str, Measured], table_bytes: int, keys: int, baseline_keys: int, chunks: int
) -> Iterator[tuple[str, str, str, str]]:
    """Each target whose measurements were made: what it is, the figure, its bound and whether it is met."""

    def seconds(name: str, label: str = "") -> float:
        return results[name + label].seconds

    def gigabytes(*names: str) -> float:
        return max(results[name].rss for name in names) / 1e9

    def moved(name: str) -> float:
        return results[name].written / results[name].spill

    def to_merge(label: str) -> float:
        ratio = seconds(MERGE, label) / seconds(RUN, label)
        return _Over(ratio) if results[MERGE + label].was_stopped else ratio

    def column() -> float:
        return seconds("column prepare") + seconds("column write")

    repeated = (repeats_suite.AGREEING, repeats_suite.DISAGREEING)
    rivals = ("baseline", "floor", "DuckDB", "Spark", "Lance", "pyiceberg", "roomy")
    targets: list[tuple[str, Callable[[], float], str, float]] = [
        ("one column: write's time, to the floor's", lambda: seconds("column write") / seconds("floor"), "<=", 0.4),
        ("one column: speed, to DuckDB's MERGE", lambda: seconds("DuckDB MERGE") / column(), ">=", 4),
        ("one column: speed, to Spark's MERGE", lambda: seconds("Spark MERGE") / column(), ">=", 10),
        ("one column on v3: time, to v2's", lambda: seconds(RUN, V3) / seconds(RUN, V2), "<=", 1.15),
        ("one column on v3: speed, to DuckDB's MERGE", lambda: to_merge(V3), ">=", 2),
        ("one column, equality deletes: time, to none", lambda: seconds(RUN, EQUALITY) / seconds(RUN, V2), "<=", 1.5),
        ("one column, equality deletes: speed, to DuckDB's MERGE", lambda: to_merge(EQUALITY), ">=", 2),
        (
            "one column from a table: time, to the same from Parquet",
            lambda: seconds("from a table") / seconds("from Parquet"),
            "<=",
            1.2,
        ),
        (
            "a window: speed, to DuckDB's MERGE from the same query",
            lambda: seconds("DuckDB MERGE from a query") / seconds("run of a query"),
            ">=",
            2,
        ),
        ("a window: GB of RSS", lambda: gigabytes("run of a query"), "<=", 2),
        ("repeated keys: GB of RSS, with --memory 1GB", lambda: gigabytes(*repeated), "<=", 1.2),
        (
            "repeated keys: time, to none",
            lambda: max(map(seconds, repeated)) / seconds(repeats_suite.UNIQUE),
            "<=",
            2,
        ),
        (
            "one key on half of the source: time for ten times the rows",
            lambda: seconds(repeats_suite.MANY) / seconds(repeats_suite.FEW),
            "<=",
            11,
        ),
        (
            "job: % of the first run's bytes read, after 1% more rows",
            lambda: 100 * results[job_suite.LATER].spill / results[job_suite.FIRST].spill,
            "<=",
            5,
        ),
        ("job: bytes of data files that a quiet run opens", lambda: results[job_suite.MANY_RUNS].spill, "<=", 0),
        (
            "job: a quiet run's time after many runs, to that after 3",
            lambda: seconds(job_suite.MANY_RUNS) / seconds(job_suite.FEW_RUNS),
            "<=",
            1.2,
        ),
        (
            "job: a quiet command's time, to importing the libraries",
            lambda: seconds(job_suite.COMMAND) / seconds(job_suite.IMPORTS),
            "<=",
            1.3,
        ),
        ("in the store: bytes moved, to the table's, groups of 128 MB", lambda: moved(label(128, True)), "<=", 0.3),
        ("in the store: the same, groups of 32 MB", lambda: moved(label(32, True)), "<=", 0.7),
        ("in the store: bytes moved by the undo, to the table's", lambda: moved(UNDO), "<=", 0.3),
        (
            "in the store: time at 50 MB/s, to a plain write's",
            lambda: seconds(label(128, True)) / seconds(label(128, False)),
            "<=",
            0.2,
        ),
        ("write: time, to the floor's", lambda: seconds("write") / seconds("floor"), "<=", 0.75),
        ("write: speed, to the baseline's", lambda: seconds("baseline write") / seconds("write"), ">=", 6),
        (
            "build: time at 50 ms a request, to none",
            lambda: seconds("build on S3, 50 ms a request") / seconds("build on S3"),
            "<=",
            1.5,
        ),
        *(
            (
                f"{command}: time for ten times the small files",
                lambda command=command: seconds(f"{MANY_FILES}: {command}") / seconds(f"{FEW_FILES}: {command}"),
                "<=",
                11,
            )
            for command in ("run", "audit")
        ),
        (
            "prepare in 8 GB: speed, to the baseline's with no limit",
            lambda: seconds("baseline prepare") / seconds("roomy prepare"),
            ">=",
            1.3,
        ),
        ("audit: time, to the floor's", lambda: seconds("audit") / seconds("floor"), "<=", 1.3),
        (
            "write: time for each batch, with ten times the batches",
            lambda: seconds(f"{batches_suite.MANY}: write") / seconds(f"{batches_suite.FEW}: write") / 10,
            "<=",
            2,
        ),
        (
            "run: time for ten times the narrow rows",
            lambda: seconds(size_suite.MANY) / seconds(size_suite.FEW),
            "<=",
            11,
        ),
        (
            "waiting function: speed on four workers, to one",
            lambda: seconds(cluster_suite.label(1)) / seconds(cluster_suite.label(4)),
            ">=",
            3.5,
        ),
        (
            "bytes built under a compactor of small files, to none",
            lambda: results[compactor_suite.COMPACTED].written / results[compactor_suite.ALONE].written,
            "<=",
            1.1,
        ),
        ("prepare: GB of scratch", lambda: results["prepare"].spill / 1e9, "<=", 3),
        ("pilot: % of the full prepare's time", lambda: 100 * seconds("pilot prepare") / seconds("prepare"), "<=", 20),
        ("pilot: % of the table's bytes", lambda: 100 * results["pilot write"].written / table_bytes, "<=", 1),
        (
            "read: keys per CPU-second, to the baseline's",
            lambda: results["baseline read"].cpu_seconds / results["read"].cpu_seconds * keys / baseline_keys,
            ">=",
            8,
        ),
        (
            "read at 50 ms: speed, to the baseline's in as many processes",
            lambda: seconds("baseline read, 50 ms a GET") / seconds("read, 50 ms a GET") * keys / baseline_keys,
            ">=",
            4,
        ),
        (
            "any command: GB of RSS",
            lambda: gigabytes(*(name for name in results if not name.startswith(rivals))),
            "<=",
            2,
        ),
        ("cheap function: time, to --set's", lambda: seconds("cheap function") / seconds("expression"), "<=", 1.5),
        (
            "embeddings: CPU, to writing them once",
            lambda: results["embeddings"].cpu_seconds / results["floor of embeddings"].cpu_seconds,
            "<=",
            8,
        ),
        ("async function: % of 2,000 calls a second", lambda: 100 * seconds(IDEAL) / seconds(WHOLE), ">=", 80),
        ("explain: seconds", lambda: seconds("explain"), "<=", 10),
        *(
            (
                f"growth of {step} for 10 times the rows",
                lambda step=step: seconds(step) / seconds(step, TENTH),
                "<=",
                11,
            )
            for step in ("stage", "prepare", "write")
        ),
        (
            "many chunks: their whole cost, % of reading as many full ones",
            lambda: 100 * seconds("read, many one-key chunks") / (seconds("read") * chunks * CHUNK_KEYS / keys),
            "<=",
            10,
        ),
        ("status: seconds", lambda: seconds("status, many chunks"), "<=", 1),
        ("--help: seconds", lambda: seconds("--help"), "<=", 1),
    ]
    for name, figure, sign, bound in targets:
        with suppress(KeyError):
            value = figure()
            is_met = value >= bound if sign == ">=" else value <= bound
            shown = f"over {value:.2f}" if isinstance(value, _Over) else f"{value:.2f}"
            yield name, shown, f"{sign} {bound}", "met" if is_met else "MISSED"
