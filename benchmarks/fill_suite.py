"""Stage, prepare and write on one generated table, beside the baseline and the floor."""

import shutil
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pyiceberg.types import StringType

from benchmarks import comments
from benchmarks.dataset import NEW_COLUMN, Dataset, create_table
from benchmarks.measure import PRODUCT, Bench, Measured, module, size_of
from fill_assets.state.journal import Journal
from fill_assets.state.receipt import require_current
from fill_assets.state.workdir import WorkDir
from tests.support import etl
from tests.support.rest_catalog import TOKEN, RestFront

_RUNNER_LIMIT = "6.4GB"
"""What DuckDB allows itself on a machine with 8 GB."""
_WINDOW = f"SELECT comment_id, min(posted_date) OVER (PARTITION BY docket_id) AS {NEW_COLUMN} FROM "


class Suite:
    """`label` tells this table's measurements from another's."""

    def __init__(self, bench: Bench, root: Path, dataset: Dataset, label: str, front: RestFront) -> None:
        self.bench, self.root, self.dataset, self.label, self.front = bench, root, dataset, label, front
        self.files: list[Path] = []
        self.work, self.reads = WorkDir(root / "work"), root / "staged" / "reads.parquet"

    def generate(self) -> None:
        self.files = self.dataset.write_data_files(self.root / "data")
        self.table_bytes = size_of(self.root / "data")
        print(
            f"-- {self.dataset.rows:,} rows in {len(self.files)} files, "
            f"{self.table_bytes / self.dataset.rows:.0f} bytes a row",
            flush=True,
        )

    def stage(self) -> None:
        self.dataset.write_manifest(self.root / "manifest.parquet")
        self._product(
            "plan",
            "plan",
            "--manifest",
            self.root / "manifest.parquet",
            spill=self.work.plans / ".work",
            output=self.work.plans,
        )
        self.dataset.write_parts(self.work)
        self._product("stage", "stage", "--out", self.reads.parent, output=self.reads.parent)

    def attributes(self) -> None:
        self._product("attributes", "attributes", output=self.work.root)

    def review(self) -> None:
        self._product("audit", "audit", spill=self.work.root / "audit")
        self._product("report", "report", output=self.work.root)
        self._product("diff", "diff", "--out", out := self.root / "diff.parquet")
        self._product("explain", "explain", comments.identities(np.array([7]), self.dataset.seed)["comment_id"][0])
        out.unlink()

    def fill(self, name: str = "", *scope: str) -> None:
        prefix, folder = f"{name} " * bool(name), self._prepare(name, *scope)
        self._product(f"{prefix}write", "write", output=folder)
        batches = Journal(self.work, require_current(self.work).receipt.prepare_id).batches().values()
        print(
            f"-- {sum(b.last.rows_changed or 0 for b in batches):,} rows filled in {len(batches)} batches", flush=True
        )

    def pilot(self) -> None:
        self.fill("pilot", "--docket", comments.PILOT_DOCKET)

    def as_the_workflow(self) -> None:
        """Build every batch, then commit them with a second command, for which other writers would wait."""
        folder = self._prepare("workflow")
        self._product("workflow build", "write", "--build-only", output=folder)
        self._product("workflow commit", "write", output=folder)
        fill = self.work.fill
        records = (self.work.preimages / require_current(self.work).receipt.prepare_id).rglob("build.json")
        needed = [*fill.glob("*.json*"), fill / "files.parquet", fill / "drift.parquet", *records]
        print(f"-- the commit job downloads {sum(path.stat().st_size for path in needed) / 1e6:.1f} MB", flush=True)
        shutil.rmtree(folder)

    def _prepare(self, name: str, *scope: str) -> Path:
        table = f"default.{name or 'product'}"
        folder = create_table(self.front.catalog, table, self.files)
        prepare = ["prepare", "--table", table, "--reads", self.reads, *scope]
        self._product(f"{name} prepare".lstrip(), *prepare, spill=self.work.fill / "work", output=self.work.fill)
        return folder

    @cached_property
    def values(self) -> Path:
        self.dataset.write_values(path := self.root / "values.parquet")
        return path

    def with_new_column(self, table: str) -> Path:
        """Make a table of the shared files, whose new column is empty. Return its own folder."""
        folder = create_table(self.front.catalog, table, self.files)
        self.front.catalog.load_table(table).update_schema().add_column(NEW_COLUMN, StringType()).commit()
        return folder

    def new_column(self, spark: bool) -> None:
        """One new text column for every row, from a Parquet file in another order than the table's."""
        rivals = {"DuckDB MERGE": "merge_duckdb"} | ({"Spark MERGE": "merge_spark"} if spark else {})
        folders = {name: self.with_new_column(f"default.{name}") for name in ("column", *rivals.values())}
        source = ["--table", "default.column", "--key", "comment_id", "--from", self.values]
        self._product("column prepare", "prepare", *source, spill=self.work.fill / "work", output=self.work.fill)
        self._product("column write", "write", output=folders["column"])
        for title, name in rivals.items():
            command = [*module(name), self.front.url, f"default.{name}", self.values, scratch := self.root / name]
            whole = self.measure(title, command, spill=scratch, output=folders[name])
            if (warm := scratch.with_suffix(".seconds")).exists():
                self.bench.results[title] = replace(whole, seconds=float(warm.read_text()))
                print(f"-- of which the MERGE in a warm JVM took {self.bench.results[title].seconds:.1f} s", flush=True)
            self._require_same(f"default.{name}", "default.column")
        for folder in folders.values():
            shutil.rmtree(folder)

    def query(self) -> None:
        """Give every row the first date of its docket, beside DuckDB's MERGE from the same query."""
        ours, theirs = "default.queried", "default.query_merged"
        folders = [self.with_new_column(name) for name in (ours, theirs)]
        run = ["run", "--table", ours, "--key", "comment_id", "--query", _WINDOW + ours]
        self._product("run of a query", *run, spill=self.work.fill / "work", output=folders[0])
        scratch, query = self.root / "query-spill", f'{_WINDOW}lake."default".query_merged'
        merge = [*module("merge_duckdb"), self.front.url, theirs, query, scratch]
        self.measure("DuckDB MERGE from a query", merge, spill=scratch, output=folders[1])
        self._require_same(theirs, ours)
        for folder in folders:
            shutil.rmtree(folder)

    def whole_runs(self, lance: bool) -> None:
        """One `run` that adds a column, beside DuckDB's MERGE and, if asked, Lance."""
        if lance:
            self._lance(self.values)
        create_table(self.front.catalog, "default.column", self.files)
        self.with_new_column("default.merged")
        run = ["run", "--table", "default.column", "--add-columns"]
        self._product("run from Parquet", *run, "--key", "comment_id", "--from", self.values)
        merge = [*module("merge_duckdb"), self.front.url, "default.merged", self.values, self.root / "spill"]
        self.measure(f"DuckDB MERGE{self.label}", merge)
        self._require_same("default.merged", "default.column")
        if lance:
            self._product("run of an expression", *run, "--set", "lowered = lower(comment_id)")

    def _lance(self, values: Path) -> None:
        """This comes before DuckDB's MERGE, which puts its delete files among the data files."""
        folder = self.root / "lance"
        for step, argument in (("load", self.root / "data"), ("merge", values), ("expression", "lower(comment_id)")):
            self.measure(f"Lance {step}", [*module("lance_column"), step, folder, argument], output=folder)

    def roomy_prepare(self) -> None:
        self._prepare("roomy", "--memory", "8GB")

    def floor(self) -> None:
        (out := self.root / "floor").mkdir()
        self.measure(f"floor{self.label}", [*module("floor"), self.root / "data", out], output=out)
        shutil.rmtree(out)

    def baseline(self) -> None:
        table, scratch = "default.baseline", self.root / "baseline"
        folder = create_table(self.front.catalog, table, self.files)
        scratch.mkdir()
        for title, step, output, *limit in (
            ("prepare, capped at 8 GB", "prepare", scratch, _RUNNER_LIMIT),
            ("prepare", "prepare", scratch),
            ("write", "write", folder),
        ):
            command = [*module("baseline_fill"), step, self.front.url, table, scratch, self.reads, *limit]
            self.measure(f"baseline {title}{self.label}", command, spill=scratch / "spill", output=output)
        self._require_same(table)
        for path in (folder, scratch):
            shutil.rmtree(path)

    def upsert(self) -> None:
        table = "default.upserted"
        folder = create_table(self.front.catalog, table, self.files)
        command = [*module("upsert"), self.front.url, TOKEN, table, self.work.fill / "fill.parquet"]
        self.measure(f"pyiceberg upsert{self.label}", command, output=folder)
        self._require_same(table)

    def measure(self, *command: Any, **measured: Any) -> Measured:
        """Every command finds the table in the page cache. Otherwise whichever came first would pay for the disk."""
        for path in self.files:
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass
        return self.bench.run(*command, **measured)

    def _product(self, name: str, *arguments: object, spill: Path | None = None, output: Path | None = None) -> None:
        environment = {**self.front.environment(), "SPICY_REGS_CATALOG_LOCK": "benchmark"}
        command = [*PRODUCT, *arguments, "--workdir", self.work.root]
        self.measure(name + self.label, command, environment, spill=spill, output=output)

    def _require_same(self, table: str, product: str = "default.product") -> None:
        query = "SELECT count(*), count(subtype), sum(hash(*COLUMNS(*))) FROM lake."
        with etl.connect(self.front.url) as db:
            ours, theirs = (db.execute(query + name).fetchone() for name in (product, table))
        if ours != theirs:
            sys.exit(f"The product's table is {ours}, and {table} is {theirs}.")
        print(f"-- the product's table equals {table}", flush=True)
