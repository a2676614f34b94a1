"""The targets, as ratios within one run."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from benchmarks.measure import Measured
from fill_assets.comments.read.chunks import CHUNK_KEYS

TENTH, LONG_BODIES, TINY = ", a tenth", ", long bodies", ", upsert's size"


def judge(
    results: dict[str, Measured], table_bytes: int, keys: int, baseline_keys: int, chunks: int
) -> Iterator[tuple[str, str, str, str]]:
    """Each target whose measurements were made: what it is, the figure, its bound and whether it is met."""

    def seconds(name: str, label: str = "") -> float:
        steps = ("write: build", "write: commit") if name == "write" else (name,)
        return sum(results[step + label].seconds for step in steps)

    def gigabytes(*names: str) -> float:
        return max(results[name].rss for name in names) / 1e9

    targets: list[tuple[str, Callable[[], float], str, float]] = [
        (
            "read: keys per CPU-second, to the baseline's",
            lambda: results["baseline read"].cpu_seconds / results["read"].cpu_seconds * keys / baseline_keys,
            ">=",
            8,
        ),
        (
            "read at 50 ms: speed, to one baseline process",
            lambda: seconds("baseline read, 50 ms a GET") / seconds("read, 50 ms a GET") * keys / baseline_keys,
            ">=",
            4,
        ),
        ("stage: GB of RSS", lambda: gigabytes("stage"), "<=", 2),
        ("attributes: GB of RSS", lambda: gigabytes("attributes"), "<=", 2),
        ("prepare: speed, to the baseline's", lambda: seconds("baseline prepare") / seconds("prepare"), ">=", 4),
        ("prepare: GB of RSS", lambda: gigabytes("prepare"), "<=", 2),
        ("prepare: GB of scratch", lambda: results["prepare"].spill / 1e9, "<=", 3),
        ("write: speed, to the baseline's", lambda: seconds("baseline write") / seconds("write"), ">=", 4),
        ("write: time, to the floor's", lambda: seconds("write") / seconds("floor"), "<=", 2),
        ("write: GB of RSS", lambda: gigabytes("write: build", "write: commit"), "<=", 2),
        (
            "lock: % of the baseline's write",
            lambda: 100 * seconds("first commit to last") / seconds("baseline write"),
            "<=",
            2,
        ),
        (
            "pilot: % of the table's bytes",
            lambda: 100 * sum(results[f"pilot write: {s}"].written for s in ("build", "commit")) / table_bytes,
            "<=",
            1,
        ),
        *(
            (
                f"growth of {step} for 10 times the rows",
                lambda step=step: seconds(step) / seconds(step, TENTH),
                "<=",
                11,
            )
            for step in ("stage", "prepare", "write")
        ),
        ("long bodies: GB of RSS", lambda: gigabytes(f"prepare{LONG_BODIES}", f"write: build{LONG_BODIES}"), "<=", 2),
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
            yield name, f"{value:.2f}", f"{sign} {bound}", "met" if (value >= bound) == (sign == ">=") else "MISSED"
