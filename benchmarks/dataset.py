"""Lays the invented comments out as a manifest, parts and Iceberg tables."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import Catalog as IcebergCatalog

from benchmarks import comments
from fill_assets.comments.read.chunks import PART, Chunk, chunks_of
from fill_assets.examples.comments.sandbox import SCHEMA
from fill_assets.executor import in_order
from fill_assets.parquet import stored
from fill_assets.state.workdir import WorkDir

NEW_COLUMN = "tracking_nbr"
FILE_BYTES = 128 << 20
_FEWEST_FILE_ROWS = 12_000
"""With long bodies, this makes one file of more than a gigabyte of text."""
_GROUP_ROWS, _GROUP_CHARACTERS = 122_880, 80_000_000


@dataclass(frozen=True)
class Dataset:
    rows: int
    seed: int
    body_characters: int = comments.BODY_CHARACTERS

    def write_manifest(self, path: Path) -> None:
        with pq.ParquetWriter(path, pa.schema([("key", pa.large_string())]), compression="zstd") as out:
            for start in range(0, self.rows, 1_000_000):
                numbers = np.arange(start, min(self.rows, start + 1_000_000))
                out.write_table(pa.table({"key": comments.manifest_keys(numbers, self.seed).to_arrow()}))

    def write_values(self, path: Path) -> None:
        with pq.ParquetWriter(
            path, pa.schema(dict.fromkeys(("comment_id", NEW_COLUMN), pa.large_string())), compression="zstd"
        ) as out:
            for start in range(0, self.rows, 1_000_000):
                frame = comments.identities(np.arange(start, min(self.rows, start + 1_000_000)), self.seed)
                values = frame.select("comment_id", pl.format("trk-{}", pl.col("n") * 7919 % 10**9).alias(NEW_COLUMN))
                out.write_table(values.to_arrow(), _GROUP_ROWS)

    def scattered_keys(self, count: int) -> pa.Table:
        """The keys of comments that are drawn at random from the whole table."""
        numbers = np.random.default_rng(self.seed).choice(self.rows, count, replace=False)
        return comments.identities(numbers, self.seed).select("comment_id").to_arrow()

    def write_parts(self, work: WorkDir) -> None:
        """Stand in for a read of the planned keys, which at full size would need 76 GB of objects."""

        def write(chunk: Chunk) -> None:
            chunk.part.parent.mkdir(parents=True, exist_ok=True)
            stored.write(chunk.part, comments.part(pa.chunked_array([chunk.keys()]), self.seed), PART)

        for _ in in_order(write, chunks_of(work)):
            pass

    def write_data_files(self, folder: Path, file_rows: int | None = None) -> list[Path]:
        """Files of about 128 MB, with the comments in scattered order, as compaction leaves them."""
        folder.mkdir(parents=True)
        stride = next(n for n in range(int(self.rows * 0.618), 2 * self.rows) if math.gcd(n, self.rows) == 1)
        file_rows = file_rows or max(_FEWEST_FILE_ROWS, int(FILE_BYTES / (58 + 0.36 * self.body_characters)))
        group_rows = min(_GROUP_ROWS, _GROUP_CHARACTERS // self.body_characters)
        ids = [field.with_metadata({"PARQUET:field_id": str(n)}) for n, field in enumerate(SCHEMA, 1)]

        def write(first: int) -> Path:
            path, last = folder / f"compacted-{first:09d}.parquet", min(self.rows, first + file_rows)
            with pq.ParquetWriter(path, pa.schema(ids), compression="zstd") as out:
                for start in range(first, last, group_rows):
                    numbers = np.arange(start, min(last, start + group_rows)) * stride % self.rows
                    out.write_table(comments.table_rows(numbers, self.seed, self.body_characters))
            return path

        return list(in_order(write, range(0, self.rows, file_rows)))


def create_table(catalog: IcebergCatalog, name: str, files: list[Path]) -> Path:
    """A table over files that other tables share. Return its own folder."""
    table = catalog.create_table(name, SCHEMA)
    table.add_files(list(map(str, files)))
    Path(table.location(), "data").mkdir()
    return Path(table.location())
