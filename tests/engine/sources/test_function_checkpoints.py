"""A function's results serve only the fill that paid for them, and only while the function is the same."""

import importlib
import itertools
import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import pyarrow as pa
import pytest

from fill_assets import FillError, backfill, function, open_fill
from fill_assets.engine.prepare import preparer
from tests.support.world import World

SALES = pa.schema({"id": pa.int64(), "net": pa.int64(), "gross": pa.int64(), "token": pa.string()})
ROWS = 40


@pytest.fixture(autouse=True)
def sales(world, monkeypatch):
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    rows = [(n, 1 + n % 2) for n in range(ROWS)]
    world.orders(rows[: ROWS // 2], rows[ROWS // 2 :], schema=SALES)
    yield
    sys.modules.pop("mine", None)


def fill(world, called, column="gross", **arguments):
    return backfill(world.table, set={column: called}, **{"workdir": world.work.root, "key": "id", **arguments})


def times(rate):
    return [rate * (1 + n % 2) for n in range(ROWS)]


def stored(world):
    return list(world.work.results.rglob("*.arrow"))


class Model:
    """Nothing about it but its results shows its rate."""

    def __init__(self, rate, most_calls=None):
        self.rates, self.calls, self.most_calls = [rate], [], [most_calls]

    def predict(self, net):
        if len(self.calls) == self.most_calls[0]:
            raise ConnectionError
        self.calls.append(net)
        return self.rates[0] and net * self.rates[0]


def interrupt(world, called, **arguments):
    with pytest.raises(FillError, match="ConnectionError"):
        fill(world, called, **arguments)


def test_a_corrected_function_gives_its_new_results(world):
    fill(world, Model(19).predict).undo()
    fill(world, Model(None).predict)
    fill(world, Model(2).predict, filter="id < 10")
    fill(world, Model(5).predict)
    assert (world.column("gross"), stored(world)) == (times(2)[:10] + times(5)[10:], [])


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_table_of_the_same_name_in_another_catalog_has_its_own_results(world, tmp_path, is_finished):
    if is_finished:
        fill(world, Model(19).predict)
    else:
        interrupt(world, Model(19, 30).predict)
    prod = World(tmp_path / "prod").orders([(n, 1 + n % 2) for n in range(ROWS)], schema=SALES)
    fill(prod, Model(2).predict, workdir=world.work.root)
    assert prod.column("gross") == times(2)


def test_only_a_pure_function_shares_a_call_between_rows(world):
    fill(world, lambda net: uuid4(), "token")
    assert len(set(world.column("token"))) == ROWS
    model = Model(3)
    fill(world, function(pure=True)(model.predict))
    assert world.column("gross") == times(3)
    assert len(model.calls) <= 4, "two inputs, in each of two files"


@pytest.mark.parametrize("key", ["id", "net", ()])
def test_an_interrupted_prepare_is_carried_on_after_a_compaction(world, key):
    interrupt(world, Model(2, 30).predict, key=key)
    world.compact()
    fill(world, (model := Model(2)).predict, key=key)
    assert (world.column("gross"), stored(world)) == (times(2), [])
    assert 10 < len(model.calls) <= 10 + 8, "the rows that were left, and a few that were not"


@pytest.mark.parametrize(
    ("arguments", "version", "old_results"),
    [({"results": "keep"}, None, 30), ({"results": "discard"}, None, 0), ({}, 2, 0)],
)
def test_other_results_for_the_same_inputs_are_refused_until_the_user_chooses(world, arguments, version, old_results):
    interrupt(world, Model(19, 30).predict)
    with pytest.raises(FillError, match=r"other results.*results='keep'.*results='discard'"):
        fill(world, (model := Model(2)).predict)
    assert len(model.calls) <= 4
    fill(world, function(version=version)(model.predict), **arguments)
    pairs = list(zip(world.column("gross"), times(1), strict=True))
    assert sorted(gross // net for gross, net in pairs) == [2] * (ROWS - old_results) + [19] * old_results


def test_a_prepare_that_stops_after_its_last_call_is_carried_on(world):
    with patch.object(preparer, "write_outputs", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        fill(world, Model(2).predict)
    fill(world, (model := Model(2)).predict)
    assert (world.column("gross"), len(model.calls) <= 8) == (times(2), True)


MODULE = """
def gross(id, net):
    if id == 39:
        raise ConnectionError
    return 2 * net
"""


def prepare(world, text, name="gross", **flags):
    sys.modules.pop("mine", None)
    Path("mine.py").write_text(text)
    return world.prepare(call=f"gross = mine:{name}", **{"key": "id", **flags})


def test_an_edit_a_new_name_or_other_inputs_are_refused_before_any_call(world):
    with pytest.raises(FillError, match="ConnectionError"):
        prepare(world, MODULE)
    never_called = "def gross(id, net): raise AssertionError\nrenamed = gross\ndef other(net): ..."
    for name, doubt in (("gross", "text of its module"), ("renamed", "is now mine:renamed"), ("other", "other inputs")):
        with pytest.raises(FillError, match=f"{doubt}.*--results discard"):
            prepare(world, never_called, name)
    prepare(world, MODULE.replace("39", "400"), results="keep")
    world.write()
    assert world.column("gross") == times(2)


def test_a_second_prepare_computes_afresh_until_the_write_has_begun(world):
    text = "import os\ncalls = []\ndef gross(net):\n    calls.append(net)\n    return net * int(os.environ['RATE'])"
    for rate in ("19", "2"):
        os.environ["RATE"] = rate
        prepare(world, text)
    with pytest.raises(FillError, match=r"batch(es are| is) left"):
        world.write(max_batches=1)
    world.compact()
    last = prepare(world, text)
    assert len(sys.modules["mine"].calls) <= 8
    world.write()
    assert world.column("gross") == times(2)
    world.undo(0, last.prepare_id)
    assert stored(world) == []


@pytest.mark.parametrize("key", ["id", "net", ()])
def test_no_token_is_given_twice_when_a_half_written_fill_is_prepared_again(world, key):
    Path("mine.py").write_text("import uuid\ndef token(net): return uuid.uuid4()")
    again = partial(world.prepare, call="token = mine:token", key=key)
    again()
    with pytest.raises(FillError, match=r"batch(es are| is) left"):
        world.write(max_batches=1)
    world.compact()
    with pytest.raises(FillError, match="other results"):
        again()
    again(results="keep")
    world.write()
    assert len(set(world.column("token")) - {None}) == ROWS


COMPACTED = """
calls = []

def gross(id, net):
    calls.append(id)
    if len(calls) == 40:
        compact()
    return 2 * net
"""


@pytest.mark.parametrize("front_end", ["python", "cli"])
@pytest.mark.system
def test_a_compaction_during_the_prepare_repeats_no_call(world, cli, front_end):
    Path("mine.py").write_text(COMPACTED)
    sys.path.insert(0, os.getcwd())
    mine = importlib.import_module("mine")
    mine.compact = world.compact
    if front_end == "python":
        fill(world, mine.gross)
    else:
        code, output = cli("run", "--workdir", world.work.root, "--key", "id", "--call", "gross = mine:gross")
        assert code == 0, output
    assert (world.column("gross"), stored(world)) == (times(2), [])
    assert len(mine.calls) == ROWS


@pytest.mark.parametrize("pattern", ["*.arrow", "*.json"])
def test_a_damaged_checkpoint_is_computed_again(world, pattern):
    interrupt(world, Model(19, 30).predict)
    for path in world.work.results.rglob(pattern):
        path.write_bytes(path.read_bytes()[:-16] + bytes(range(16)))
    fill(world, Model(2).predict)
    assert world.column("gross") == times(2)


def test_forgetting_deletes_a_fills_results_and_those_of_no_table_but_not_another_fills(world):
    interrupt(world, Model(19, 5).predict, filter="id < 10")
    others = stored(world)
    name = prepare(world, "def gross(net): return net").fill_name
    (old := world.work.results / ("a" * 32) / ("b" * 32)).mkdir(parents=True)
    (old / "0.arrow").write_bytes(b"results in format 1")
    open_fill(world.table, name, world.work.root).forget()
    assert stored(world) == others != []


@pytest.mark.system
def test_another_machine_carries_on_from_the_results_in_the_bucket(world, minio, tmp_path):
    os.environ.pop("AWS_ENDPOINT_URL_S3", None)
    os.environ |= {
        "AWS_ENDPOINT_URL": minio.url,
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": minio.properties["s3.access-key-id"],
        "AWS_SECRET_ACCESS_KEY": minio.properties["s3.secret-access-key"],
    }
    url = f"{minio.new_bucket()}/work"
    machines = itertools.cycle(str(tmp_path / name) for name in ("one", "other"))
    os.environ["XDG_CACHE_HOME"] = next(machines)
    interrupt(world, Model(19, 30).predict, workdir=url)
    os.environ["XDG_CACHE_HOME"] = next(machines)
    result = fill(world, (model := Model(19)).predict, workdir=url)
    assert (world.column("gross"), len(model.calls) <= 10 + 8) == (times(19), True)
    result.undo()
    os.environ["XDG_CACHE_HOME"] = next(machines)
    fill(world, Model(2).predict, workdir=url)
    assert (world.column("gross"), list(tmp_path.rglob("*.arrow"))) == (times(2), [])
