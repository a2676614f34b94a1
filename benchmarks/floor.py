"""The floor of a write: decode and re-encode the same files with pyarrow, on all cores. Usage: floor FROM TO"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq


def rewrite(source: Path, folder: Path) -> None:
    file = pq.ParquetFile(source)
    with pq.ParquetWriter(folder / source.name, file.schema_arrow, compression="zstd") as out:
        for group in range(file.num_row_groups):
            out.write_table(file.read_row_group(group, use_threads=False))


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: rewrite(source, Path(sys.argv[2])), Path(sys.argv[1]).iterdir()))
