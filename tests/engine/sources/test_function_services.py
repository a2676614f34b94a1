"""A function that calls a service: async, at a rate, with retries, and stopped while it hangs."""

import asyncio
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

from fill_assets import FillError, backfill, function
from fill_assets.engine.sources.function.gate import WHOLE_RATE
from tests.support.manual import blocks, commands

PAGE = "docs/guides/functions.md"


pytestmark = pytest.mark.usefixtures("own_modules")


def numbered(world, count, files=1):
    rows = [(n,) for n in range(count)]
    schema = pa.schema({"id": pa.int64(), "size": pa.int64()})
    return world.orders(*(rows[start::files] for start in range(files)), schema=schema)


def fill(world, called, **arguments):
    return backfill(world.table, set={"size": called}, workdir=world.work.root, key="id", **arguments)


@pytest.mark.system
def test_the_manuals_geocoder_fills_two_new_columns(world, cli):
    world.orders([(1, "Main St"), (2, None)], schema=pa.schema({"id": pa.int64(), "address": pa.string()}))
    Path("geo.py").write_text(blocks(PAGE, "python")[2][1])
    Path("geocoder.py").write_text("async def find(address): return {'lat': len(address), 'lon': -0.5}")
    ours = {"W": world.work.root, "crm.users": world.name}
    code, output = cli(*(ours.get(word, word) for word in shlex.split(commands(PAGE)[1])[1:]))
    assert code == 0, output
    assert (world.column("lat"), world.column("lon")) == ([7, None], [-0.5, None])
    assert [str(world.table.schema().find_type(name)) for name in ("lat", "lon")] == ["double"] * 2


def test_async_calls_overlap_on_one_loop_even_where_another_is_running(world):
    numbered(world, 12, files=2)
    loops, flying, peaks, three = set(), set(), [], asyncio.Barrier(3)

    @function(concurrency=3)
    async def size(id):
        loops.add(asyncio.get_running_loop())
        flying.add(id)
        peaks.append(len(flying))
        await asyncio.wait_for(three.wait(), 60)
        flying.remove(id)
        return await asyncio.to_thread(abs, -id)

    async def notebook():
        fill(world, size, dry_run=True)
        fill(world, size)

    asyncio.run(notebook())
    assert (world.column("size"), max(peaks), len(loops)) == (list(range(12)), 3, 1)


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_an_async_failure_shows_only_its_own_frames(world, error):
    async def size(id):
        raise error("no luck")

    with pytest.raises(FillError, match=rf"(?s)id=0.*raise error.*{error.__name__}") as stopped:
        fill(numbered(world, 1), size)
    assert str(stopped.value).count('File "') == 1


def test_the_rate_holds_across_threads_and_assignments_and_counts_retries(world):
    numbered(world, 10, files=2)
    starts, tried = [], set()

    @function(concurrency=20, rate="50/s", retries=1)
    def size(id):
        starts.append(time.time())
        if id not in tried:
            tried.add(id)
            raise TimeoutError
        return id

    began = time.time()
    backfill(world.table, set={"size": size, "other": size}, workdir=world.work.root, add_columns=True)
    assert world.column("size") == world.column("other") == list(range(10))
    assert (len(starts), [at for n, at in enumerate(sorted(starts)) if at < began + n / 50]) == (30, [])


def test_lanes_take_turns_and_leave_no_tick_unused():
    lanes = [inner for lane in WHOLE_RATE.split(2) for inner in lane.split(3)]
    assert sorted(lane.tick_after(100) for lane in lanes) == list(range(101, 107))


def test_a_forecast_counts_the_rate(world):
    [forecast] = fill(
        numbered(world, 500), function(rate="100/s", concurrency=500)(lambda id: id), dry_run=True
    ).forecasts
    assert forecast.seconds == pytest.approx(5)


@pytest.mark.parametrize("rate", [50, "50", "0/s", "50/week", "-1/s"])
def test_a_rate_needs_a_number_and_a_unit(rate):
    with pytest.raises(FillError, match=r"rate is .*50/s"):
        function(rate=rate)


@pytest.mark.parametrize("has_response", [True, False])
def test_a_retry_waits_as_long_as_the_server_asks(world, has_response):
    starts, busy, headers = [], OSError(), {"Retry-After": "0.4"}
    vars(busy).update({"response": SimpleNamespace(headers=headers)} if has_response else {"headers": headers})

    @function(retries=1)
    async def size(id):
        starts.append(time.monotonic())
        if len(starts) == 1:
            raise busy
        return 7

    fill(numbered(world, 1), size)
    assert (world.column("size"), starts[1] - starts[0] >= 0.4) == ([7], True)


HANGING = """
import asyncio, os, pathlib, time
import fill_assets

def plain(id):
    with open("calls", "a") as calls:
        calls.write(f"{id}\\n")
    if id == 40 and os.environ.get("HANG"):
        pathlib.Path("hangs").touch()
        time.sleep(1e6)
    return id

async def awaited(id):
    return await asyncio.to_thread(plain, id)
"""


@pytest.mark.system
@pytest.mark.parametrize("name", ["plain", "awaited"])
def test_the_first_ctrl_c_ends_a_hung_call_and_keeps_the_results(world, name):
    numbered(world, 50)
    Path("mine.py").write_text(HANGING)
    flags = ["--workdir", world.work.root, "--table", world.name, "--call", f"size = mine:{name}"]
    command = [Path(sys.executable).with_name("fill-comment-fields"), "run", *flags]
    with subprocess.Popen(
        command,
        env=os.environ | {"HANG": "1"},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it as ignored.
    ) as process:
        try:
            while not Path("hangs").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            _, said = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, "Stopped: Interrupted" in said, "Traceback" in said) == (3, True, False), said
    Path("calls").unlink()
    world.prepare(call=f"size = mine:{name}")
    world.write()
    assert world.column("size") == list(range(50))
    assert len(Path("calls").read_text().split()) <= 10 + 8, "a few calls show that it is the same function"
