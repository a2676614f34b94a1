"""Generates seeded data, runs baseline, floor and product on it, and checks that they give the same table."""

import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import psutil
import typer
from tabulate import tabulate

from benchmarks import (
    batches_suite,
    cluster_suite,
    compactor_suite,
    filter_suite,
    formats_suite,
    function_suite,
    job_suite,
    plot,
    read_suite,
    repeats_suite,
    scaling_suite,
    size_suite,
    source_suite,
    store_suite,
    targets,
    waiting_suite,
)
from benchmarks.dataset import Dataset
from benchmarks.fill_suite import Suite
from benchmarks.measure import PRODUCT, Bench
from fill_assets.executor import cores
from tests.support.rest_catalog import RestFront

_LONG_BODY, _LONG_BODY_ROWS, _UPSERT_ROWS, _S3_ROWS = 100_000, 12_000, 3_000, 4_000_000
_COMPACTED_ROWS = 960_000
_ROW_BYTES, _STORE_BYTES = 256, 2 << 30
_SOURCE_ROWS, _NARROW_ROWS, _WAITING_ROWS = 4_000_000, 26_000_000, 100_000
_RIVALS_ROWS = (250_000, 500_000, 1_000_000, 2_000_000, 4_000_000)
_REPEATED_ROWS = 200_000
_JOB_RUNS = 300
_FUNCTION_ROWS, _VECTORS = 4_000_000, 500_000
_ASYNC_ROWS = 26_000


class Part(StrEnum):
    read = "read"
    fill = "fill"
    baseline = "baseline"
    review = "review"
    column = "column"
    formats = "formats"
    query = "query"
    files = "files"
    latency = "latency"
    others = "others"
    upsert = "upsert"
    sources = "sources"
    repeats = "repeats"
    filter = "filter"
    job = "job"
    store = "store"
    batches = "batches"
    size = "size"
    cluster = "cluster"
    compactor = "compactor"
    rivals = "rivals"
    function = "function"
    waiting = "waiting"


def main(
    rows: Annotated[
        int, typer.Option(min=2_000, help="Rows in the table. The default needs 60 GB of disk.")
    ] = 26_400_000,
    keys: Annotated[int, typer.Option(min=2, help="Keys in each read.")] = 500_000,
    baseline_keys: Annotated[int | None, typer.Option(min=2, help="Give the slow baseline only this many.")] = None,
    chunks: Annotated[int, typer.Option(min=2, help="Chunks in the read that measures Dagster's share.")] = 1_500,
    files: Annotated[int, typer.Option(min=1, help="Small files, to compare with ten times as many.")] = 1_000,
    spark: Annotated[bool, typer.Option(help="Also run Spark's MERGE; see benchmarks/merge_spark.py.")] = False,
    lance: Annotated[bool, typer.Option(help="Also run Lance, which needs pylance.")] = False,
    batches: Annotated[int, typer.Option(min=1, help="Batches, to compare with ten times as many.")] = 200,
    svg: Annotated[Path | None, typer.Option(help="Draw the times in this file.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=1000)] = 0,
    only: Annotated[
        list[Part] | None, typer.Option(help="Run only these parts; baseline and review need fill.")
    ] = None,
    under: Annotated[Path | None, typer.Option(help="Where the data goes. Default: the temporary folder.")] = None,
) -> None:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    parts, table_bytes, baseline_keys = only or list(Part), 1, min(keys, baseline_keys or keys)
    print(
        f"{cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.machine()}, Python {platform.python_version()}"
    )
    with tempfile.TemporaryDirectory(prefix="fill-benchmark-", dir=under) as scratch:
        root = Path(scratch).resolve()
        bench = Bench(root / "log")

        @contextmanager
        def suite(dataset: Dataset, label: str, fill: bool = True) -> Iterator[Suite]:
            with RestFront(root / "table", str(root / "table" / "warehouse"), {}) as front:
                made = Suite(bench, root / "table", dataset, label, front)
                made.generate()
                if fill:
                    made.stage()
                    made.fill()
                yield made
            shutil.rmtree(root / "table")

        bench.run("--help", [*PRODUCT, "--help"])
        if {Part.fill, Part.column, Part.formats, Part.query} & set(parts):
            with suite(Dataset(rows, seed), "", Part.fill in parts) as full:
                table_bytes = full.table_bytes
                if {Part.fill, Part.column} & set(parts):
                    full.floor()
                for part, steps in {
                    Part.review: (full.review, full.attributes, full.as_the_workflow),
                    Part.fill: (full.pilot,),
                    Part.column: (lambda: full.new_column(spark),),
                    Part.formats: (lambda: formats_suite.run(full),),
                    Part.query: (full.query,),
                    Part.baseline: (full.roomy_prepare, full.baseline),
                }.items():
                    for step in steps if part in parts else ():
                        step()
        if Part.files in parts:
            scaling_suite.many_files(bench, root / "files", files)
        if Part.latency in parts:
            scaling_suite.slow_storage(bench, root / "latency", Dataset(min(rows, _S3_ROWS), seed))
        if Part.sources in parts:
            source_suite.run(bench, root / "sources", min(rows, _SOURCE_ROWS), seed)
        if Part.repeats in parts:
            repeats_suite.run(bench, root / "repeats", min(rows, _REPEATED_ROWS))
        if Part.filter in parts:
            filter_suite.run(bench, root / "filter", min(rows, _SOURCE_ROWS))
        if Part.job in parts:
            job_suite.run(bench, root / "job", min(rows, _NARROW_ROWS), min(_JOB_RUNS, max(4, rows // 1000)))
        if Part.store in parts:
            store_suite.run(bench, root / "store", min(rows * _ROW_BYTES, _STORE_BYTES), seed)
        if Part.batches in parts:
            batches_suite.run(bench, root / "batches", batches)
        if Part.size in parts:
            size_suite.run(bench, root / "size", min(rows, _NARROW_ROWS))
        if Part.compactor in parts:
            compactor_suite.run(bench, root / "compactor", min(rows, _COMPACTED_ROWS))
        if Part.cluster in parts:
            cluster_suite.run(bench, root / "cluster", min(rows // 100, _WAITING_ROWS))
        for count in sorted({min(rows, count) for count in _RIVALS_ROWS}) if Part.rivals in parts else ():
            with suite(Dataset(count, seed), f", {count:,} rows", fill=False) as sized:
                sized.whole_runs(lance and count == min(rows, max(_RIVALS_ROWS)))
        if Part.others in parts:
            with suite(Dataset(rows // 10, seed), targets.TENTH):
                pass
            with suite(Dataset(min(rows // 50, _LONG_BODY_ROWS), seed, _LONG_BODY), targets.LONG_BODIES):
                pass
        if Part.upsert in parts:
            with suite(Dataset(min(rows // 10, _UPSERT_ROWS), seed), targets.TINY) as tiny:
                tiny.upsert()
        if Part.function in parts:
            function_suite.run(bench, root / "function", min(rows, _FUNCTION_ROWS), min(rows, _VECTORS))
        if Part.waiting in parts:
            waiting_suite.run(bench, root / "waiting", min(rows, _ASYNC_ROWS))
        if Part.read in parts:
            read_suite.run(bench, root, keys, baseline_keys, chunks)
    judged = targets.judge(bench.results, table_bytes, keys, baseline_keys, chunks)
    print("\n" + tabulate(judged, ["target", "measured", "bound", ""], disable_numparse=True))
    if svg:
        svg.write_text(plot.draw({name: found.seconds for name, found in bench.results.items()}, rows))


if __name__ == "__main__":
    typer.run(main)
