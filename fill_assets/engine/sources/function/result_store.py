"""The files of one checkpoint: small, never changed, and searched by the digest of a row's key and inputs."""

import secrets
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from fill_assets.engine.cells import not_null
from fill_assets.engine.digest import Digests, wide_digests
from fill_assets.iceberg.positions import Indices
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.formats import VERSION_KEY, Format

FORMAT = Format(2, "Delete it, and its results are computed again.")
_SAMPLE_KEY = b"sample"
_FIND = "SELECT rowid, file, place FROM results WHERE high = ? AND low = ? LIMIT 1"
_DROP_AMBIGUOUS = """
    DELETE FROM results
    WHERE (high, low) IN (SELECT high, low FROM results GROUP BY high, low HAVING min(result) < max(result))
"""


class ResultSample(NamedTuple):
    """A few rows of a file, on which the function can be tried again."""

    inputs: list[pa.Array]
    results: pa.Array
    """In the column's type."""


def sample_places(results: pa.Array) -> Indices:
    """Choose the first result that is NULL, the first that is not, the middle one and the last."""
    given = not_null(results)
    return np.unique([given.argmin(), given.argmax(), len(given) // 2, len(given) - 1])


def whole_files(work: WorkDir, folder: Path) -> list[Path]:
    """List the files whose name is their checksum. A damaged one is skipped, so none needs flushing to the disk."""
    return [path for path in work.fetch_folder(folder) if path.stem == xxhash.xxh3_128_hexdigest(path.read_bytes())]


def sample_of(path: Path) -> ResultSample:
    *inputs, results = pa.ipc.open_stream(_read(path).schema.metadata[_SAMPLE_KEY]).read_next_batch().columns
    return ResultSample(inputs, results)


class ResultStore:
    """Finds and adds results. Its index is a temporary file, so no number of results fills memory.

    Unless results are `shared`, each goes to one row. Rows that nothing tells apart, and that got different results,
    get none of them: the table may hold some already.
    """

    def __init__(self, work: WorkDir, folder: Path, files: list[Path], shared: bool) -> None:
        self._work, self._folder, self._shared = work, folder, shared
        self._files: list[Path] = []
        self._mutex = threading.Lock()
        self._index = sqlite3.connect("", check_same_thread=False)
        self._index.execute("CREATE TABLE results (high INT, low INT, file INT, place INT, result INT)")
        for path in files:
            self._enter(path)
        self._index.execute("CREATE INDEX by_digest ON results (high, low)")
        if not shared:
            self._index.execute(_DROP_AMBIGUOUS)

    def take(self, digests: Digests, wanted: Indices) -> Iterator[tuple[Indices, pa.Array]]:
        """Yield those of the wanted rows that have results here, with the results."""
        if not self._files:
            return
        by_file = defaultdict[int, list[tuple[int, int]]](list)
        with self._mutex:
            for row, digest in zip(wanted.tolist(), digests[wanted].view(np.int64).tolist(), strict=True):
                for entry, file, place in self._index.execute(_FIND, digest).fetchall():
                    by_file[file].append((row, place))
                    if not self._shared:
                        self._index.execute("DELETE FROM results WHERE rowid = ?", [entry])
        for file, pairs in by_file.items():
            rows, places = np.array(pairs).T
            yield rows, _read(self._files[file])["result"].take(places)

    def add(self, digests: Digests, results: pa.Array, sample: ResultSample) -> None:
        high, low = np.ascontiguousarray(digests.view(np.int64).T)
        columns = [*sample.inputs, sample.results]
        encoded_sample = _encoded(pa.record_batch(columns, [str(place) for place in range(len(columns))]))
        metadata = {VERSION_KEY: str(FORMAT.version), _SAMPLE_KEY: encoded_sample.to_pybytes()}
        content = _encoded(pa.record_batch({"high": high, "low": low, "result": results}, metadata=metadata))
        partial = self._folder / f".{secrets.token_hex(6)}.partial"
        self._folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        path = partial.replace(self._folder / f"{xxhash.xxh3_128_hexdigest(content)}.arrow")
        self._work.keep(path)
        if self._shared:
            with self._mutex:
                self._enter(path)

    def close(self) -> None:
        with self._mutex:
            self._index.close()

    def _enter(self, path: Path) -> None:
        stored = _read(path)
        high, low = stored["high"].to_pylist(), stored["low"].to_pylist()
        results = repeat(0) if self._shared else wide_digests([stored["result"]]).view(np.int64)[:, 0].tolist()
        entries = zip(high, low, repeat(len(self._files)), range(stored.num_rows), results, strict=False)
        self._index.executemany("INSERT INTO results VALUES (?, ?, ?, ?, ?)", entries)
        self._files.append(path)


def _encoded(batch: pa.RecordBatch) -> pa.Buffer:
    out = pa.BufferOutputStream()
    with pa.ipc.new_stream(out, batch.schema) as writer:
        writer.write_batch(batch)
    return out.getvalue()


def _read(path: Path) -> pa.RecordBatch:
    with pa.memory_map(str(path)) as file:
        stored = pa.ipc.open_stream(file).read_next_batch()
    FORMAT.require_readable(stored.schema.metadata[VERSION_KEY.encode()].decode(), path)
    return stored
