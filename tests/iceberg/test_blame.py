"""A file is called damaged only for an error in decoding it."""

import errno
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.errors import as_fill_error
from fill_assets.iceberg.rows import StoredFile
from fill_assets.iceberg.store import DamagedFile, blamed_on
from fill_assets.parquet import stored
from fill_assets.state.receipt import FILES_FORMAT
from tests.support import faults

FULL_MEMORY = pa.ArrowMemoryError("malloc of size 64 failed")


@pytest.mark.parametrize(
    "error",
    [
        FULL_MEMORY,
        OSError("ZSTD decompression failed: Allocation error : not enough memory"),
        OSError("Couldn't deserialize thrift: std::bad_alloc"),
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.EMFILE, "Too many open files"),
        pa.ArrowTypeError("a bug of ours"),
        pa.ArrowNotImplementedError("no such cast"),
    ],
    ids=str,
)
def test_the_machines_errors_and_ours_are_not_damage(error):
    with pytest.raises(type(error)), blamed_on("file"):
        raise error


@pytest.mark.parametrize("content", [b"", b"not Parquet at all", b"PAR1" + b"\xff" * 8 + b"\x08\0\0\0PAR1"])
def test_bytes_that_do_not_decode_are_damage(content):
    with pytest.raises(DamagedFile, match="Cannot decode file"), blamed_on("file"):
        pq.read_metadata(pa.BufferReader(content))


def test_a_full_memory_does_not_make_a_stored_file_damaged(tmp_path):
    stored.write(path := tmp_path / "files.parquet", pa.table({"path": ["a"]}), FILES_FORMAT)
    with patch.object(pq, "ParquetFile", side_effect=FULL_MEMORY), pytest.raises(MemoryError):
        stored.read(path, FILES_FORMAT)
    with pytest.raises(MemoryError), stored.opened(path, FILES_FORMAT):
        raise FULL_MEMORY


def test_a_full_memory_while_settling_leaves_the_batch_to_be_settled(configured, sqlite):
    world = configured(sqlite).ready()
    faults.crashed(faults.crash_after_landing, world.write)
    with patch.object(StoredFile, "_slices", side_effect=FULL_MEMORY), pytest.raises(MemoryError) as raised:
        world.write()
    assert (world.states(), "ran out of memory" in str(as_fill_error(raised.value))) == (["pending"], True)
    world.write()
    assert (world.states(), world.column("channel")) == (["verified"], ["web"] * 2)


def test_a_full_memory_while_building_fails_no_batch(world):
    world.orders([(1, "DE")]).prepare(set="channel = 'web'")
    with patch.object(StoredFile, "_slices", side_effect=FULL_MEMORY), pytest.raises(MemoryError):
        world.write()
    world.write()
    assert (world.states(), world.column("channel")) == (["verified"], ["web"])
