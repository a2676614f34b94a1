"""The sink's contract, with 10-row fragments."""

import threading
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.engine.build import sink as sink_module
from fill_assets.engine.build import verify
from fill_assets.engine.build.sink import Sink
from fill_assets.errors import Refused, StorageError
from fill_assets.iceberg import rows as rows_module
from fill_assets.iceberg.store import Store
from tests.support import faults
from tests.support.comments import row


@pytest.fixture
def state(world, monkeypatch):
    monkeypatch.setattr(sink_module, "MOST_FILE_ROWS", 10)
    return world.create([row("old")]).catalog.load()


def batches(state, count, rows=5):
    for start in range(0, count, rows):
        yield pa.RecordBatch.from_pylist([row(f"{n:04d}") for n in range(start, start + rows)], state.schema.as_arrow())


def test_files_appear_in_order_before_the_input_ends(world, state):
    before, seen = world.stored(), []

    def watched():
        for batch in batches(state, 35):
            seen.append(len(world.stored() - before))
            yield batch

    with Sink(state) as sink:
        [files] = sink.each(lambda _: sink.write(watched(), state.schema), [0])

    assert seen == [0, 0, 1, 1, 2, 2, 3]
    assert [file.rows for file in files] == [10, 10, 10, 5]
    ids = [i for file in files for i in pq.read_table(file.path)["comment_id"].to_pylist()]
    assert ids == [f"{n:04d}" for n in range(35)]
    assert world.rows() == [row("old")], "nothing is visible before a commit"


def test_writers_reach_their_bound_and_never_pass_it(state):
    together, busy, most, honest = threading.Barrier(3), set(), [0], Store.upload

    def upload(store, source, path):
        busy.add(path)
        most.append(len(busy))
        together.wait(30)
        honest(store, source, path)
        busy.remove(path)

    with patch.object(Store, "upload", upload), Sink(state, writers=3) as sink:
        written = sink.each(lambda _: sink.write(batches(state, 20), state.schema), range(9))

    assert (max(most), sum(map(len, written))) == (3, 18)


def test_files_keep_to_the_tables_target_size(world):
    state = world.create([row("old")], properties={"write.target-file-size-bytes": "60000"}).catalog.load()
    with Sink(state) as sink:
        files = sink.write(batches(state, 6000, 100), state.schema)
    assert len(files) > 1
    assert max(file.size for file in files) <= 60000


def test_a_late_refusal_leaves_no_file_and_no_snapshot(world, monkeypatch):
    world.standard(files=3, rows=60).prepare()
    stored, snapshot, honest, most_files = world.stored(), world.snapshot_id, verify.Expectation.add, []
    monkeypatch.setattr(sink_module, "MOST_FILE_ROWS", 10)
    monkeypatch.setattr(rows_module, "SLICE_BYTES", 1000)

    def refuse_the_last_row(expectation, aligned):
        if "c2-59" in aligned.rows.batch["comment_id"].to_pylist():
            most_files.append(len(world.stored() - stored))
            raise Refused("the last row is wrong")
        return honest(expectation, aligned)

    with (
        faults.row_writer(),
        patch.object(verify.Expectation, "add", refuse_the_last_row),
        pytest.raises(Refused, match="the last row"),
    ):
        world.write(by_file=False)

    assert most_files[0] >= 5
    assert (world.stored(), world.snapshot_id, world.states()) == (stored, snapshot, ["failed"])
    assert not list(world.work.preimages.rglob("*.parquet"))


@pytest.mark.parametrize("refused_stream", [0, 1])
def test_the_inputs_verdict_comes_ahead_of_an_earlier_storage_error(state, refused_stream):
    def stream(number):
        yield from batches(state, 30)
        if number == refused_stream:
            raise Refused("the input's verdict")

    with (
        patch.object(Store, "upload", side_effect=StorageError("storage")),
        pytest.raises(Refused, match="verdict"),
        Sink(state, writers=1) as sink,
    ):
        sink.each(lambda number: sink.write(stream(number), state.schema), [0, 1])


def test_cleaning_up_goes_on_through_an_interrupt(world, state):
    stored, honest, interrupts = world.stored(), Store.delete, [KeyboardInterrupt] * 2

    def delete(store, path):
        if interrupts:
            raise interrupts.pop()
        honest(store, path)

    def refused():
        yield from batches(state, 30)
        raise Refused("late")

    with patch.object(Store, "delete", delete), pytest.raises(Refused, match="late"), Sink(state) as sink:
        sink.each(lambda _: sink.write(refused(), state.schema), [0])
    assert (world.stored(), interrupts) == (stored, [])
