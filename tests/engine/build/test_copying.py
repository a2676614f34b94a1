"""Chunks that do not change are copied byte for byte, and each of the checks on that can fail."""

import os
import threading
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.expressions import EqualTo
from pyiceberg.types import LongType, StringType
from thrift.Thrift import TType

from fill_assets.engine.build import apply, batch_builder, chunk_copier, file_editor
from fill_assets.engine.verdict import CheckFailed
from fill_assets.errors import Refused, Unfinished
from fill_assets.parquet import footer, splice
from fill_assets.request import Mode
from tests.support import faults
from tests.support.minio import FaultyProxy

COUNT = 12
ROWS = pa.table(
    {
        "order_id": range(COUNT),
        "country": [f"c{n:02d}" for n in range(COUNT)],
        "channel": ["held"] * 4 + [None, "held"] * 4,
        "note": [f"n{n:02d}" for n in range(COUNT)],
    }
)
FILLED = ["held"] * 4 + ["new", "held"] * 4


@pytest.fixture
def prepared(world):
    world.orders().add_file(ROWS, row_group_size=4, write_page_index=True, compression="none")
    world.prepare(key="order_id", set="channel = 'new'")
    return world


def chunk_bytes(path):
    content, stored = Path(path).read_bytes(), pq.read_metadata(path)
    chunks = (
        (g, stored.row_group(g).column(c)) for g in range(stored.num_row_groups) for c in range(stored.num_columns)
    )
    return {
        (g, c.path_in_schema): content[c.dictionary_page_offset or c.data_page_offset :][: c.total_compressed_size]
        for g, c in chunks
    }


def way(world):
    [found] = world.journal.batches()[0].last.ways.values()
    return found


def test_only_chunks_with_a_changed_cell_are_encoded_and_deletes_follow_the_file(prepared):
    prepared.delete(1, key="order_id")
    prepared.write(build_only=True)
    prepared.delete(4, key="order_id")
    prepared.write()
    line = prepared.journal.batches()[0].last
    old, new = chunk_bytes(*line.files), chunk_bytes(*line.new_files)
    assert [place for place in old if old[place] != new[place]] == [(1, "channel"), (2, "channel")]
    assert (way(prepared), line.superseded) == ("copied", 1)
    assert prepared.column("channel") == [cell for n, cell in enumerate(FILLED) if n not in (1, 4)]
    assert not pq.read_metadata(*line.new_files).row_group(0).column(0).has_offset_index


def test_a_narrower_type_a_renamed_and_a_dropped_column_and_the_sources_bounds(world):
    world.orders(
        [(n, "DE", n, None) for n in range(4)],
        schema=pa.schema({"order_id": pa.int32(), "a": pa.string(), "b": pa.int32(), "count": pa.int32()}),
    )
    with world.table.update_schema() as update:
        update.update_column("order_id", LongType()).update_column("count", LongType()).delete_column("b")
        update.rename_column("a", "country").add_column("channel", StringType())
    world.prepare(key="order_id", set=["count = order_id + 2 ** 40", "channel = country"])
    world.write()
    assert (way(world), world.column("count")[1]) == ("copied", 2**40 + 1)
    assert pq.read_schema(*world.journal.batches()[0].last.new_files).names == [
        "order_id",
        "country",
        "count",
        "channel",
    ]
    opened = [
        len(world.table.scan(EqualTo(*test)).plan_files())
        for test in (("country", "DE"), ("country", "FR"), ("channel", "DE"), ("channel", "FR"))
    ]
    assert opened == [1, 0, 1, 0]


def _flip_a_byte(self, part, leaf, name, honest=splice.Writer._copy):
    self._keeps = False
    data = honest(self, part, leaf, name)
    if name == b"note":
        self._out.seek(-1, os.SEEK_CUR)
        self._out.write(b"\xff")
    return data


def _swap_two_chunks(self, parts, honest=splice.Writer.add_group):
    honest(self, [parts[0], parts[3], parts[2], parts[1]])


def _leave_a_row_group_short(self, honest=splice.Writer.close):
    self._groups[-1][footer.RowGroup.ROWS] = TType.I64, 3
    honest(self)


def _misstate_a_bound(self, part, leaf, name, honest=splice.Writer._copy):
    data = honest(self, part, leaf, name)
    return data | {12: (TType.STRUCT, data[12][1] | {5: (TType.STRING, b"a")})} if name == b"note" else data


def _alter_a_kept_cell(aligned, columns, honest=apply.apply):
    return faults._with_cell(honest(aligned, columns), "channel", "other")


FAULTS = {
    "a flipped byte": (splice.Writer, "_copy", _flip_a_byte, "copied chunks that differ"),
    "two chunks swapped": (splice.Writer, "add_group", _swap_two_chunks, "copied chunks that differ"),
    "a wrong bound": (splice.Writer, "_copy", _misstate_a_bound, "copied chunks that differ"),
    "a row group short": (splice.Writer, "close", _leave_a_row_group_short, r"found row groups of \[4, 4, 3\]"),
    "a wrong cell": (apply, "apply", _alter_a_kept_cell, "row 4 of what was written differs"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_file_is_stopped_before_the_commit(prepared, fault):
    stored, (owner, name, wrong, words) = prepared.stored(), FAULTS[fault]
    with patch.object(owner, name, wrong), pytest.raises(CheckFailed, match=words):
        prepared.write()
    assert (prepared.stored(), prepared.states()) == (stored, ["failed"])


@pytest.mark.parametrize("fault", ["two chunks swapped", "a wrong cell"])
def test_a_wrong_file_that_was_committed_is_found_and_undone(prepared, fault):
    before = prepared.rows()
    with patch.object(*FAULTS[fault][:3]), faults.unverified():
        faults.crashed(faults.crash_after_landing, prepared.write)
    with pytest.raises(Refused, match="committed and failed"):
        prepared.write()
    assert [verdict.passed for verdict in prepared.audit()] == [False]
    prepared.undo(0)
    assert prepared.rows() == before


def _with_an_unknown_field(world):
    [path] = world.catalog.load().data_files
    with open(path, "rb") as file:
        tree = footer.Footer.read(file).tree
    size = int.from_bytes((content := Path(path).read_bytes())[-8:-4], "little")
    Path("odd.parquet").write_bytes(content[: -8 - size] + footer.ending(tree | {99: (TType.I64, 4)}))
    world.table.delete()
    world.register(Path("odd.parquet").resolve()).prepare(key="order_id", set="channel = 'new'")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda world: world.delete(0, 1, 2, 3, 5, 7, 9, key="order_id"), "most of its rows are deleted"),
        (lambda world: world.prepare(set="channel = 'new'", where="order_id=4"), "few of its rows change"),
        (_with_an_unknown_field, "field (99)"),
    ],
)
def test_the_journal_says_why_rows_were_written_instead(prepared, change, why):
    change(prepared)
    prepared.write(mode=Mode.MERGE_ON_READ)
    assert (why in way(prepared), "new" in prepared.column("channel")) == (True, True)
    assert [verdict.passed for verdict in prepared.audit()] == [True]


def test_a_row_group_too_large_to_hold_is_streamed_and_leaves_no_stray_file(prepared, monkeypatch):
    monkeypatch.setattr(chunk_copier, "MOST_ENCODED_BYTES", 10)
    prepared.write()
    assert ("too large" in way(prepared), prepared.column("channel"), prepared.sweep()) == (True, FILLED, {})


def test_a_disk_that_fills_during_a_copy_is_named_and_nothing_is_left(prepared):
    stored = prepared.stored()
    with (
        patch.object(splice.Writer, "close", side_effect=OSError(28, "No space left on device")),
        pytest.raises(Unfinished, match="No space"),
    ):
        prepared.write()
    assert prepared.stored() == stored


def test_files_of_later_batches_are_built_meanwhile_and_discarded_if_the_run_stops(world):
    world.standard().prepare()
    stored, first, together, honest = (
        world.stored(),
        next(iter(world.catalog.load().data_files)),
        threading.Barrier(3),
        file_editor.edit_file,
    )

    def edit(sink, changes):
        made = honest(sink, changes)
        together.wait(30)
        if changes.path == first:
            raise Refused("the first is wrong")
        return made

    with patch.object(batch_builder, "edit_file", edit), pytest.raises(Refused, match="the first is wrong"):
        world.write()
    assert (world.stored(), world.states(), list(world.work.preimages.rglob("*.*"))) == (stored, ["failed"], [])


@pytest.mark.system
def test_object_storage_is_read_in_a_few_large_ranges_and_only_where_needed(lake, minio):
    rows = pa.table({"order_id": range(3000), "note": [os.urandom(4000).hex() for _ in range(3000)]})
    lake.orders().table.append(rows)
    [(path, file)] = lake.catalog.load().data_files.items()
    with FaultyProxy(minio) as proxy:

        def fetched(step):
            proxy.requests.clear()
            step()
            ranges = [
                r.headers["Range"][6:].split("-") for r in proxy.requests if r.method == "GET" and path.endswith(r.path)
            ]
            return len(ranges), sum(int(end) + 1 - int(start) for start, end in ranges) / file.file_size_in_bytes

        lake.front.vend = lambda: {**minio.properties, "s3.endpoint": proxy.url}
        assert fetched(lambda: lake.prepare(key="order_id", set="channel = 'new'"))[1] < 0.2
        assert fetched(lake.write) == (4, pytest.approx(1, 0.1))
    assert lake.sql("SELECT count(channel) AS n, sum(length(note)) AS size FROM TABLE") == [
        {"n": 3000, "size": 24_000_000}
    ]
