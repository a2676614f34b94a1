"""A function's results in the work directory: small files that never change, found by the digest of their inputs."""

import hashlib
import json
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from fill_assets.engine.digest import Digests
from fill_assets.lake.catalog.positions import Indices
from fill_assets.lake.formats import VERSION_KEY, Format
from fill_assets.lake.workdir import WorkDir

FORMAT = Format(1, "Delete it, and its results are computed again.")
_FIND = """
    SELECT wanted.key, low, file, place FROM json_each(?) AS wanted CROSS JOIN results ON high = wanted.value
"""


def folder_of(work: WorkDir, column: str, function: str) -> Path:
    """All that one function has computed for one column, in any version."""
    return work.results / _named([column, function])


def _named(parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class KeptResults:
    """Finds what was kept before it was made. Its index is a temporary file, so no number of results fills memory.

    A file is named by its checksum, and one that does not match is passed over. So none is flushed to the disk.
    """

    def __init__(self, work: WorkDir, column: str, function: str, variant: object) -> None:
        self._work, self._folder = work, folder_of(work, column, function) / _named(variant)
        self._files = [path for path in work.fetch_folder(self._folder) if _is_whole(path)]
        self._index, self._mutex = sqlite3.connect("", check_same_thread=False), threading.Lock()
        self._index.execute("CREATE TABLE results (high INTEGER, low INTEGER, file INTEGER, place INTEGER)")
        for number, path in enumerate(self._files):
            kept = _read(path)
            rows = zip(kept["high"].to_pylist(), kept["low"].to_pylist(), repeat(number), range(kept.num_rows))
            self._index.executemany("INSERT INTO results VALUES (?, ?, ?, ?)", rows)
        self._index.execute("CREATE INDEX by_digest ON results (high, low, file, place)")

    def find(self, digests: Digests) -> Iterator[tuple[Indices, pa.Array]]:
        """Indices into `digests`, each at most once, with their results."""
        if not self._files:
            return
        high, low = digests.view(np.int64).T
        with self._mutex:
            found = np.array(self._index.execute(_FIND, [json.dumps(high.tolist())]).fetchall(), np.int64)
        found = found.reshape(-1, 4)
        found = found[low[found[:, 0]] == found[:, 1]]
        found = found[np.unique(found[:, 0], return_index=True)[1]]
        found = found[np.argsort(found[:, 2], kind="stable")]
        for of_file in np.split(found, np.flatnonzero(np.diff(found[:, 2])) + 1) if len(found) else ():
            yield of_file[:, 0], _read(self._files[of_file[0, 2]])["result"].take(of_file[:, 3])

    def add(self, digests: Digests, results: pa.Array) -> None:
        high, low = np.ascontiguousarray(digests.view(np.int64).T)
        kept = pa.record_batch(
            {"high": high, "low": low, "result": results}, metadata={VERSION_KEY: str(FORMAT.version)}
        )
        out = pa.BufferOutputStream()
        with pa.ipc.new_stream(out, kept.schema) as writer:
            writer.write_batch(kept)
        content, partial = out.getvalue(), self._folder / f".{secrets.token_hex(6)}.partial"
        self._folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        self._work.keep(partial.replace(self._folder / f"{xxhash.xxh3_128_hexdigest(content)}.arrow"))

    def close(self) -> None:
        with self._mutex:
            self._index.close()


def _is_whole(path: Path) -> bool:
    return path.stem == xxhash.xxh3_128_hexdigest(path.read_bytes())


def _read(path: Path) -> pa.RecordBatch:
    with pa.memory_map(str(path)) as file:
        kept = pa.ipc.open_stream(file).read_next_batch()
    FORMAT.require_readable(kept.schema.metadata[VERSION_KEY.encode()].decode(), path)
    return kept
