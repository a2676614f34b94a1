"""A Python function as a source: how it is called, and how it fails."""

import os
import shlex
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets import FillError, FillWarning, backfill, function, history
from fill_assets.engine.build import apply
from fill_assets.engine.digest import wide_digests
from fill_assets.engine.prepare import evaluator
from tests.support import readers
from tests.support.manual import blocks, commands

POSTS = pa.schema({"id": pa.int64(), "title": pa.string(), "body": pa.string(), "size": pa.int64()})


def posts(world, count=6, files=2):
    rows = [(n, f"title {n}", "x" * (n % 50), None) for n in range(count)]
    return world.orders(*(rows[start::files] for start in range(files)), schema=POSTS)


pytestmark = pytest.mark.usefixtures("own_modules")


def fill(world, values=None, **arguments):
    return backfill(world.table, values, workdir=world.work.root, key="id", **arguments)


@pytest.mark.system
def test_the_manuals_command_fills_and_later_commands_never_import_the_function(world, cli):
    schema = pa.schema({"id": pa.int64(), "url": pa.string(), "host": pa.string()})
    world.orders([(1, "https://a.example/x", None), (2, None, None), (3, "http://[", "held")], schema=schema)
    before, work = readers.duckdb_rows(world.table), ("--workdir", world.work.root)
    Path("mylib").mkdir()
    Path("mylib/urls.py").write_text(blocks("docs/guides/functions.md", "python")[0][1])
    command = commands("docs/guides/functions.md")[0]
    ours = {"W": world.work.root, "crm.users": ".".join(world.table.name())}
    code, output = cli(*(ours.get(word, word) for word in shlex.split(command)[1:]), "--key", "id")
    assert (code, world.column("host")) == (0, ["a.example", None, "held"]), output
    del sys.modules["mylib.urls"]
    assert "a.example" in cli("explain", *work, 1)[1]
    assert cli("audit", *work)[0] == 0
    assert cli("undo", *work, "--fill", history(workdir=world.work.root)[0].name)[0] == 0
    assert (readers.duckdb_rows(world.table), "mylib.urls" in sys.modules) == (before, False)


def test_the_manuals_embeddings_are_forecast_and_then_added(world, capsys):
    posts(world, 600, files=1)
    sizes = []

    def encode(texts):
        sizes.append(len(texts))
        return np.array([[len(text), 0.5] for text in texts], np.float32)

    exec(
        blocks("docs/guides/functions.md", "python")[1][1],
        {"table": world.table, "model": SimpleNamespace(encode=encode)},
    )
    assert "vector: 3 calls for 600 rows" in capsys.readouterr().out
    assert (sum(sizes), max(sizes)) == (8 + 16 + 600, 256), "the dry run takes a sample for the type, and one for time"
    assert str(world.table.schema().find_type("vector")) == "list<float>"
    assert world.column("vector") == [[len(f"title {n}") + 1 + n % 50, 0.5] for n in range(600)]


def test_a_dry_run_leaves_nothing_and_blanks_nothing(world):
    posts(world, 40)
    result = fill(world, set={"title": lambda id: f"new {id}"}, overwrite="title", dry_run=True)
    assert (result.rows_to_fill, result.forecasts[0].calls, result.counts["blanked_by_column"]) == (40, 40, {})
    assert not [*world.work.fill.glob("prepare*"), *world.work.results.rglob("*")]


def test_the_forecast_tells_the_time_of_a_call_from_that_of_a_row(world):
    posts(world, 200, files=1)

    @function(batch=100)
    def size(id):
        time.sleep(0.2)
        return id

    [forecast] = fill(world, set={"size": size}, dry_run=True).forecasts
    assert (forecast.calls, 0.3 < forecast.seconds < 2) == (2, True), forecast


def test_wide_values_pass_in_slices_of_their_own_size(world, monkeypatch):
    posts(world, 3_000, files=1)
    world.delete(5, 1_000, key="id")
    for module in (evaluator, apply):
        monkeypatch.setattr(module, "SLICE_BYTES", 1 << 16)
    sizes, applied = [], apply.apply
    monkeypatch.setattr(apply, "apply", lambda rows, names: sizes.append(rows.changes.nbytes) or applied(rows, names))
    fill(world, set={"vector": lambda id: [float(id)] * 16}, add_columns=True).audit()
    assert world.column("vector") == [[n] * 16 for n in range(3_000) if n not in (5, 1_000)]
    assert max(sizes) < 1 << 17


def test_only_lists_of_floats_are_left_uncompressed_in_the_fill_file(world):
    posts(world)
    fill(world, set={"vector": lambda id: [0.5], "words": lambda title: [title], "score": "id / 2"}, add_columns=True)
    group = pq.read_metadata(world.work.fill / "fill.parquet").row_group(0)
    chunks = map(group.column, range(group.num_columns))
    assert [chunk.path_in_schema for chunk in chunks if chunk.compression != "ZSTD"] == ["vector.list.element"]


def test_inputs_are_told_apart():
    lists = pa.array([None, [], [None], [""], ["a", "b"], ["b", "a"], ["ab"]])
    structs = pa.array([None, {"x": None, "y": None}, {"x": 1, "y": 2}, {"x": 2, "y": 1}, {"x": 0}, {"y": 0}])
    texts = [pa.array([None, "", None, "", "a", "", "ab"]), pa.array([None, None, "", "", "", "a", None])]
    for columns in ([lists], [structs], texts):
        for half in wide_digests(columns).T:
            assert len(set(half)) == len(columns[0])
    assert wide_digests(texts)[4].tolist() == [10704971746801138751, 9921651196960635903], (
        "kept results are found by these"
    )


def test_lambdas_and_expressions_mix_beside_a_file(world, cli):
    posts(world, 3)
    values = pa.table({"id": [2, 0, 0, 9], "title": ["two", "zero", "zero", "nine"], "factor": [10, 3, 3, 1]})

    def both(title, source_title, /, joint="+") -> str | None:
        return title + joint + source_title

    formulas = {"size": lambda id, factor: id + factor, "both": both, "twice": "source.factor * 2"}
    fill(world, values, set=formulas, add_columns=True).audit()
    assert [world.column(name) for name in formulas] == [
        [3, None, 12],
        ["title 0+zero", None, "title 2+two"],
        [6, None, 20],
    ]
    assert "Source rows (2)" in cli("explain", "--workdir", world.work.root, 0)[1]
    fill(world, values, set={"size": lambda id, factor: id * factor}, overwrite="size")
    assert world.column("size") == [0, None, 20]


def test_a_failing_row_takes_no_other_with_it_and_is_tried_again(world, cli):
    posts(world, 20)
    os.environ["API_TOKEN"], broken, seen = "hunter2hunter2", {7}, []

    @function(batch=8, on_error="skip")
    def size(id):
        seen.extend(id.to_pylist())
        if broken & set(id.to_pylist()):
            raise KeyError(f"no luck with {os.environ['API_TOKEN']}")
        return id

    with pytest.warns(FillWarning) as told:
        fill(world, set={"size": size})
    assert world.column("size") == [None if n == 7 else n for n in range(20)]
    assert "raise KeyError" in str(told[0].message)
    assert "KeyError: 'no luck with <API_TOKEN>'" in cli("explain", "--workdir", world.work.root, 7)[1]
    broken.clear()
    seen.clear()
    fill(world, set={"size": size})
    assert (seen, world.column("size")) == ([7], list(range(20)))


@pytest.mark.parametrize(("on_error", "most_calls"), [("fail", 1), ("skip", 50)])
def test_a_function_that_always_fails_is_stopped_with_its_own_frames(world, on_error, most_calls):
    posts(world, 400)
    calls = []

    @function(on_error=on_error)
    def size(id):
        calls.append(id)
        return 1 // 0

    with pytest.raises(FillError, match=r"(?s)id=\d+.*return 1 // 0.*ZeroDivisionError") as stopped:
        fill(world, set={"size": size})
    assert (len(calls), str(stopped.value).count('File "')) == (most_calls, 1)


def test_retries_and_the_bound_on_calls_in_flight(world):
    posts(world, 24, files=4)
    flying, peaks, tried = set(), [], set()

    @function(concurrency=3, retries=1)
    def size(id):
        flying.add(id)
        time.sleep(0.02)
        peaks.append(len(flying))
        flying.remove(id)
        if id == 5 and id not in tried:
            tried.add(id)
            raise TimeoutError
        return id

    fill(world, set={"size": size})
    assert (max(peaks), len(peaks), world.column("size")) == (3, 25, list(range(24)))


def test_no_result_is_bent_to_fit(world):
    kinds = {"id": pa.int64(), "n": pa.int64(), "at": pa.timestamp("us", "UTC"), "m": pa.map_(pa.string(), pa.int64())}
    world.orders([(n, None, None, None) for n in range(4)], schema=pa.schema(kinds))
    noon = datetime(2024, 1, 1, 12, tzinfo=UTC)
    results = {
        "n": [2**60 + 1, 1.5, 2.0, object()],
        "at": [noon, noon.replace(tzinfo=None), None, None],
        "m": [{"a": 1}, {"b": 2}, {}, None],
    }
    with pytest.warns(FillWarning):
        result = fill(world, set={name: lambda id, cells=cells: cells[id] for name, cells in results.items()})
    assert [world.column(name) for name in results] == [
        [2**60 + 1, None, 2, None],
        [noon, None, None, None],
        [[("a", 1)], [("b", 2)], [], None],
    ]
    assert result.counts["refused_wrong_type_by_column"] == {"n": 2, "at": 1}


COUNTS = pa.map_(pa.string(), pa.int64())


@pytest.mark.parametrize(
    ("kind", "result", "expected"),
    [
        (COUNTS, {}, []),
        (COUNTS, [], []),
        (COUNTS, [("a", 1)], [("a", 1)]),
        (pa.list_(COUNTS), ({}, None), [[], None]),
        (pa.map_(pa.string(), COUNTS), {"a": {}}, [("a", [])]),
        (pa.struct({"m": COUNTS, "l": pa.list_(COUNTS)}), {"M": {}, "l": []}, {"m": [], "l": []}),
    ],
)
def test_a_map_may_be_empty_in_every_result_or_come_as_pairs(world, kind, result, expected):
    world.orders([(1, None)], schema=pa.schema({"id": pa.int64(), "cell": kind}))
    fill(world, set={"cell": lambda id: result})
    assert world.column("cell") == [expected]


@pytest.mark.parametrize(
    ("module", "call", "message"),
    [
        ("", "absent:size", "no module absent"),
        ("", "mine.py", "MODULE:FUNCTION"),
        ("import absent", "mine:size", r'(?s)does not import:\n  File "[^\n]*mine.py", line 1.*No module named'),
        ("def sizes(id): ...", "mine:size", "no function size.*sizes"),
        ("def size(titel): ...", "mine:size", "parameter titel.*title"),
        ("def size(): ...", "mine:size", "No parameter"),
        ("def size(id): return 'many'", "mine:size", "No result of mine:size fits its column: it returned 'many'"),
        ("import fill_assets\nsize = fill_assets.function(batch=4)(lambda id: [1])", "mine:size", "1 result for 4"),
        ("import fill_assets\nsize = fill_assets.function(batch=4)(lambda id: 'four')", "mine:size", "a str for 4"),
        ("import fill_assets\nfill_assets.function(batch=0)", "mine:size", "batch is 0"),
    ],
)
def test_bad_input_is_refused(world, module, call, message):
    posts(world, 20, files=1)
    Path("mine.py").write_text(module)
    with pytest.raises(FillError, match=message):
        world.prepare(call=f"size = {call}")


def test_results_are_kept_while_a_later_call_hangs(world, monkeypatch):
    posts(world, 3, files=1)
    monkeypatch.setattr("fill_assets.engine.sources.function.calls.FLUSH_SECONDS", 0.01)

    def size(id):
        for _ in range(500):
            if id < 2 or list(world.work.results.rglob("*.arrow")):
                return id
            time.sleep(0.01)
        return None

    fill(world, set={"size": size})
    assert world.column("size") == [0, 1, 2]


KILLED = """
import os, signal

def size(id):
    with open("calls", "a") as calls:
        calls.write(f"{id}\\n")
    if os.environ.get("KILL") and os.path.getsize("calls") > 12_000:
        os.kill(os.getpid(), signal.SIGKILL)
    return 2 * id
"""


@pytest.mark.system
def test_a_kill_and_a_compaction_repeat_at_most_a_thousand_calls(world):
    posts(world, 5_000)
    Path("mine.py").write_text(KILLED)
    flags = ["--workdir", world.work.root, "--table", ".".join(world.table.name()), "--call", "size = mine:size"]
    command = [Path(sys.executable).with_name("fill-comment-fields"), "run", *flags]
    killed = subprocess.run(command, env=os.environ | {"KILL": "1"}, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(Path("calls").read_text().split()) > 2_000
    world.compact()
    world.prepare(call="size = mine:size")
    world.write()
    assert world.column("size") == list(range(0, 10_000, 2))
    assert len(Path("calls").read_text().split()) <= 5_000 + 1_000 + 8, "a few calls show that it is the same function"
