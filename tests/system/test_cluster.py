"""`--scheduler`, on a Dask cluster of separate processes, one of which is killed in mid-task."""

import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

import dask.config
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster

from fill_assets import executor, function
from fill_assets.comments.read import chunks
from fill_assets.engine.audit.duck_commit import Comparison
from fill_assets.engine.build import batch_builder
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.function.calls import Caller
from fill_assets.iceberg.store import Store
from fill_assets.state.receipt import require_current
from resources.archive import Archive
from tests.support import comments, other_writer, readers


def process_of(order_id) -> int:
    assert executor.current().budget.memory == 3 * 10**9, "a worker inherits the budget"
    return os.getpid()


@function(concurrency=8, rate="20/s")
async def start_of(order_id) -> tuple[int, float]:
    return os.getpid(), time.time()


def only_deletes(store, path, size, honest=Store.range_cache):
    assert "delete" in path.rpartition("/")[2], f"{path} was read by the command itself"
    return honest(store, path, size)


@pytest.fixture
def cluster(lake, tmp_path):
    """The first task to reach `step` in any worker kills that worker; the marker says that it happened."""
    marker = tmp_path / "a-worker-died"
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path / "dask")}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        # By default the cluster gives a killed worker 15 seconds to be back, which a busy machine can miss.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        # Dask's profiler can deadlock Python 3.11: https://github.com/python/cpython/issues/106883
        dask.config.set({"distributed.worker.profile.enabled": False}),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local,
        Client(local, set_as_default=False) as client,
    ):

        def arm(owner, step):
            def install():
                honest = getattr(owner, step)

                def fatal(*arguments):
                    result = honest(*arguments)
                    try:
                        Path(marker).touch(exist_ok=False)
                    except FileExistsError:
                        return result
                    return os.kill(os.getpid(), signal.SIGKILL)

                setattr(owner, step, fatal)

            marker.unlink(missing_ok=True)
            client.wait_for_workers(2, timeout=300)
            client.run(install)
            return marker

        yield local.scheduler_address, arm


def test_a_whole_fill_and_its_audit_survive_killed_workers_and_read_no_data_file_here(lake, cluster, cli, monkeypatch):
    (address, arm), world = cluster, lake
    monkeypatch.setattr(chunks, "CHUNK_KEYS", 10)
    for chunk in chunks.chunks_of(world.standard().work):
        chunk.part.unlink()

    died = arm(Archive, "fetch")
    code, output = cli("read", "--workdir", world.work.root, "--scheduler", address)
    assert (code, died.exists()) == (0, True), output

    def far(step, *command):
        died = step and arm(*step)
        with patch.object(Store, "range_cache", only_deletes):
            code, output = cli(*command, "--workdir", world.work.root, "--scheduler", address)
        assert (code, not step or died.exists()) == (0, True), output

    stored = world.stored()
    far((TableRows, "in_scope"), "prepare")
    far((Sink, "put"), "write", "--batch-bytes", 1)
    far((Comparison, "run"), "audit")
    assert (world.rows(), len(world.commits())) == (world.after(), 3)
    assert len(set(world.sweep()) - stored) == 1, "the dead worker's file is left for sweep"

    world.expire()
    far((Sink, "put"), "undo", "--batch", 1, "--expected-snapshot", world.snapshot_id)
    assert comments.standard_row(1, 0) in world.rows(), "the pre-images came back from the workers"

    world.orders([(1, "DE"), (2, "FR"), (3, "DE")], [(4, "IT"), (5, "DE")]).delete(3, key="order_id")
    names = world.owner.create_table("default.names", pa.schema({"country": pa.string(), "name": pa.string()}))
    names.append(pa.table({"country": ["DE", "FR"], "name": ["Germany", "France"]}))
    common = ("run", "--table", world.name, "--add-columns")
    far(None, *common, "--from-table", "default.names", "--key", "country", "--set", "name = upper(source.name)")
    far(None, *common, "--set", "n = order_id * 2", "--filter", "order_id > 1", "--key", "order_id")
    far((Caller, "for_a_while"), *common, "--call", f"pid = {__name__}:process_of", "--memory", "3GB")
    far(None, "audit", "--table", world.name)
    assert (world.column("name"), world.column("n")) == (["GERMANY", "FRANCE", None, "GERMANY"], [None, 4, 8, 10])
    assert not {None, os.getpid()} & set(world.column("pid"))

    far(None, "prepare", "--set", "n = n + 1", "--overwrite", "n")
    assert require_current(world.work).receipt.repeatable is False, "what the workers found out came back"
    for flags in (("--set", "channel = now()::text"), ("--set", "channel = 'a'", "--filter", "year(current_date) > n")):
        assert (
            "would differ from worker to worker"
            in cli("run", "--workdir", world.work.root, "--scheduler", address, *flags)[1]
        )


def test_the_files_of_one_batch_are_built_on_both_workers_at_once(lake, cluster, tmp_path):
    (address, _), met = cluster, tmp_path / "met"
    met.mkdir()

    def wait_for_each_other():
        honest = batch_builder.edit_file

        def together(*arguments):
            (met / str(os.getpid())).touch()
            give_up = time.monotonic() + 120
            while len(list(met.iterdir())) < 2:
                assert time.monotonic() < give_up, "the other worker was given no file"
                time.sleep(0.05)
            return honest(*arguments)

        batch_builder.edit_file = together

    with Client(address, set_as_default=False) as client:
        client.run(wait_for_each_other)
    lake.standard().prepare()
    lake.write(by_file=False, scheduler=address)

    assert (lake.rows(), len(lake.commits()), len(list(met.iterdir()))) == (lake.after(), 1, 2)


def test_workers_fill_and_undo_under_equality_deletes_and_on_v3(lake, cluster):
    """Of the first file most rows change, and of the second one, so both ways of writing are taken."""
    address, filled = cluster[0], [*range(1, 8), 11]
    for version in ("2", "3"):
        files = ([(n,) for n in range(first, first + 10)] for first in (0, 10))
        lake.orders(*files, properties={"format-version": version})
        if version == "2":
            other_writer.delete_equal(lake.table, [{"order_id": 0}, {"order_id": 10}], ["order_id"])
        else:
            lake.delete(0, 10, key="order_id")
        before = readers.duckdb_by_key(lake)
        assert sorted(before) == [*range(1, 10), *range(11, 20)]
        with patch.object(Store, "range_cache", only_deletes):
            lake.prepare(key="order_id", set="note = 'n'", filter="order_id < 8 OR order_id = 11", scheduler=address)
            lake.write(batch_bytes=10**9, scheduler=address)
            assert readers.duckdb_by_key(lake) == readers.updated(before, lake.table, filled, note="n")
            lake.undo(0, scheduler=address)
        assert readers.duckdb_by_key(lake) == readers.updated(before, lake.table, filled)
        lake.owner.drop_table(lake.name)


def test_an_async_function_fills_two_columns_at_one_rate_on_all_workers(lake, cluster):
    lake.orders([(n,) for n in range(48)])
    lake.prepare(call=f"pid, began = {__name__}:start_of", add_columns=True, scheduler=cluster[0])
    lake.write()

    ticks = [int(began * 20) for began in sorted(lake.column("began"))]
    assert os.getpid() not in lake.column("pid")
    assert ticks[-1] - ticks[0] >= 44, "48 calls take 47 ticks, of which a late first call may hide a few"
