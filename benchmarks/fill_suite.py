"""Stage, prepare and write on one generated table, beside the baseline and the floor."""

import shutil
import sys
from datetime import datetime
from pathlib import Path

from benchmarks import comments
from benchmarks.dataset import Dataset, create_table
from benchmarks.measure import PRODUCT, Bench, Measured, module, size_of
from fill_assets.comments.sandbox.aged_table import SCHEMA
from fill_assets.engine.journal.journal import Journal
from fill_assets.engine.prepare.receipt import require_current
from resources.workdir import WorkDir
from tests.support import etl
from tests.support.rest_catalog import TOKEN, RestFront


class Suite:
    """`label` tells this table's measurements from another's."""

    def __init__(self, bench: Bench, root: Path, dataset: Dataset, label: str, front: RestFront) -> None:
        self.bench, self.root, self.dataset, self.label, self.front = bench, root, dataset, label, front
        self.work, self.reads = WorkDir(root / "work"), root / "staged" / "reads.parquet"

    def generate_and_stage(self) -> None:
        self.files = self.dataset.write_data_files(self.root / "data")
        self.table_bytes = size_of(self.root / "data")
        print(
            f"-- {self.dataset.rows:,} rows in {len(self.files)} files, "
            f"{self.table_bytes / self.dataset.rows:.0f} bytes a row",
            flush=True,
        )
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
        self._product("audit", "audit", "--table", "default.product", spill=self.work.root / "audit")
        self._product("report", "report", "--table", "default.product", output=self.work.root)

    def fill(self, name: str = "", *scope: str) -> None:
        """As the workflow does it: build every batch, then commit them."""
        table = f"default.{name or 'product'}"
        folder, prefix = create_table(self.front.catalog, table, self.files), f"{name} " * bool(name)
        prepare = ["prepare", "--table", table, "--reads", self.reads, *scope]
        self._product(f"{prefix}prepare", *prepare, spill=self.work.fill / "work", output=self.work.fill)
        kept = size_of(self.work.preimages)
        self._product(f"{prefix}write: build", "write", "--table", table, "--build-only", output=folder)
        self._product(f"{prefix}write: commit", "write", "--table", table, output=folder)
        receipt = require_current(self.work).receipt
        lines = Journal(self.work, receipt.prepare_id).lines()
        times = [datetime.fromisoformat(line.at) for line in lines if line.state != "built"]
        locked = (times[-1] - times[0]).total_seconds()
        self.bench.results[f"{prefix}first commit to last{self.label}"] = Measured(locked, 0, 0, 0, 0)
        print(
            f"-- {receipt.rows_to_fill:,} rows filled in {len(times) // 2} batches; "
            f"first commit to last {locked:.2f} s; "
            f"pre-images {(size_of(self.work.preimages) - kept) / 1e6:.0f} MB",
            flush=True,
        )

    def pilot(self) -> None:
        self.fill("pilot", "--docket", comments.PILOT_DOCKET)

    def floor(self) -> None:
        (out := self.root / "floor").mkdir()
        self.bench.run(f"floor{self.label}", [*module("floor"), self.root / "data", out], output=out)
        shutil.rmtree(out)

    def baseline(self) -> None:
        table, scratch = "default.baseline", self.root / "baseline"
        folder = create_table(self.front.catalog, table, self.files)
        scratch.mkdir()
        for step, output in (("prepare", scratch), ("write", folder)):
            command = [*module("baseline_fill"), step, self.front.url, table, scratch, self.reads]
            self.bench.run(f"baseline {step}{self.label}", command, spill=scratch / "spill", output=output)
        self._require_same(table)

    def upsert(self) -> None:
        table = "default.upserted"
        folder = create_table(self.front.catalog, table, self.files)
        command = [*module("upsert"), self.front.url, TOKEN, table, self.work.fill / "fill.parquet"]
        self.bench.run(f"pyiceberg upsert{self.label}", command, output=folder)
        self._require_same(table)

    def _product(self, name: str, *arguments: object, spill: Path | None = None, output: Path | None = None) -> None:
        environment = {**self.front.environment(), "SPICY_REGS_CATALOG_LOCK": "benchmark"}
        command = [*PRODUCT, *arguments, "--workdir", self.work.root]
        self.bench.run(name + self.label, command, environment, spill=spill, output=output)

    def _require_same(self, table: str) -> None:
        query = f"SELECT count(*), count(subtype), sum(hash({', '.join(SCHEMA.names)})) FROM lake."
        with etl.connect(self.front.url) as db:
            ours, theirs = (db.execute(query + name).fetchone() for name in ("default.product", table))
        if ours != theirs:
            sys.exit(f"The product's table is {ours}, and {table} is {theirs}.")
        print(f"-- the product's table equals {table}", flush=True)
