"""What keeps a prepare's cost in step with its size, and within its memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, backfill, duck, executor
from fill_assets.engine import spool
from fill_assets.engine.prepare import batches
from fill_assets.iceberg.positions import from_text
from fill_assets.state import receipt


@pytest.mark.parametrize("memory", [None, 3 * 10**9])
def test_a_spool_of_many_buckets_makes_few_pieces_and_loses_no_row(tmp_path, monkeypatch, memory):
    pieces, random = [], np.random.default_rng(0)
    for way in ("_write", "_hold"):
        honest = getattr(spool.Spool, way)
        monkeypatch.setattr(spool.Spool, way, lambda *given, honest=honest: pieces.append(honest(*given)))
    with executor.running(memory):
        rows, numbers = spool.Spool(spool.Scratch(tmp_path)), random.permutation(200_000)
    for part in np.split(numbers, 100):
        rows.scatter({"n": part}, part % 2_000)
    buckets = rows.finish()
    assert (buckets, any(tmp_path.iterdir())) == (list(range(2_000)), memory is None)
    assert all(sorted(rows.take(b)["n"].to_pylist()) == list(range(b, 200_000, 2_000)) for b in buckets)
    assert (len(pieces) < 2_500, any(tmp_path.iterdir())) == (True, False), "one for each addition would be 126,000"


@pytest.mark.parametrize("source", ["file", "expression"])
def test_rows_are_numbered_past_32_bits(world, tmp_path, source):
    """The first two files only claim their rows. They are in another partition, and so are never opened."""
    world.orders().table.update_spec().add_identity("country").commit()
    for name in "ab":
        pq.write_table(pa.table({"order_id": [1]}), tmp_path / name)
        world.register(tmp_path / name, ["FR"], rows=2**31 + 1)
    world.append([{"order_id": n, "country": "DE"} for n in (1, 2, 2)])
    (tmp_path / "values.csv").write_text("order_id,channel\n1,c1\n2,c2\n")
    stated = {"values": "values.csv"} if source == "file" else {"set": "channel = 'c' || order_id"}
    world.prepare(**stated, key="order_id", where="country=DE")
    [original] = batches.originals_of(receipt.require_current(world.work))
    assert list(from_text(original.sharing)) == [1, 2]
    world.write()
    assert world.table.scan("country = 'DE'").to_arrow()["channel"].to_pylist() == ["c1", "c2", "c2"]


@pytest.mark.parametrize(
    ("memory", "threads", "limit"), [(10**9, 2, "476.8 MiB"), (None, 4, "953.6 MiB"), (8 * 10**9, 10, "3.7 GiB")]
)
def test_threads_and_duckdb_follow_from_the_budget(tmp_path, monkeypatch, memory, threads, limit):
    monkeypatch.setattr(executor, "cores", lambda: 64)
    with executor.running(memory), duck.connect(tmp_path) as db:
        found = db.sql("SELECT current_setting('threads'), current_setting('memory_limit')").fetchone()
        assert (executor.busy_threads(), *found) == (threads, threads, limit)


def test_two_threads_keep_their_own_budgets():
    both_inside = threading.Barrier(2, timeout=60)

    def gigabytes(_=None):
        return executor.current().budget.memory // 10**9

    def command(memory):
        with executor.running(memory):
            both_inside.wait()
            [in_nested_pool] = executor.in_order(lambda _: next(executor.in_order(gigabytes, [0])), [0])
            seen = (gigabytes(), in_nested_pool)
            both_inside.wait()
        return (*seen, gigabytes())

    with ThreadPoolExecutor(2) as host:
        assert list(host.map(command, [3 * 10**9, 7 * 10**9])) == [(3, 3, 2), (7, 7, 2)]


def test_the_flag_and_the_argument_set_the_budget(world, cli):
    def memory_in_gb(order_id):
        return str(executor.current().budget.memory // 10**9)

    table = world.orders([(1,)]).table
    backfill(table, set={"channel": memory_in_gb}, memory="5GB", workdir=world.work.root)
    assert (world.column("channel"), executor.current().budget.memory) == (["5"], executor.DEFAULT_MEMORY)
    with pytest.raises(FillError, match=r"`memory` cannot be 8\. Give 1GB or more"):
        backfill(table, set={"channel": "'a'"}, memory=8)
    code, output = cli("audit", "--workdir", world.work.root, "--memory", "lots")
    assert (code, "Give a size such as" in output) == (2, True), output
