"""A key that is on many source rows."""

import datetime
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.engine.prepare import matcher, repeats, rules
from fill_assets.engine.sources import values as source_values
from fill_assets.errors import Refused
from fill_assets.state import receipt

INT, TEXT = pa.int64(), pa.string()
SCHEMA = pa.schema({"id": INT, "v": INT, "amount": INT, "label": TEXT})
COUNTS = (
    *("rows_to_fill", "unread", "other_version_only", "duplicate_ids", "null_keys", "values_unmatched", "repeatable"),
    *("cells_by_column", "replaced_by_column", "conflicted_versions_by_column", "refused_wrong_type_by_column"),
    *("held_rows_sampled", "held_compared_by_column", "held_mismatches_by_column"),
)


def prepared(world, source, **request):
    pq.write_table(pa.table(source), "values.parquet", row_group_size=16)
    return world.prepare(values="values.parquet", key="id", **request)


def listed(world, name):
    return pq.read_table(receipt.require_current(world.work).file(name)).to_pylist()


@pytest.mark.parametrize(
    "request_",
    [
        {},
        {"overwrite": ["amount", "label"], "on_null": "blank"},
        {"set": ["amount = source.amount", "label = source.label"], "overwrite": ["label"]},
        {"set": ["amount = least(id, try_cast(source.amount AS BIGINT))", "label = source.label"]},
    ],
)
@pytest.mark.system
def test_reducing_changes_no_plan_count_or_list(world, monkeypatch, request_):
    pick = Random(0).choice
    rows = [
        {"id": pick([None, *range(14)]), "v": pick([None, 1, 2]), "amount": pick([None, 7]), "label": pick([None, "x"])}
        for _ in range(120)
    ]
    amounts = [["7"], ["07", "7", " 7", "007", "0007"] * 5 + ["8"], ["bad"], ["bad", "worse"], list("123456789")]
    labels = [["x"], [None], ["y"] * 15 + [None], list("abcdefg")]
    source = [
        {"id": key, "v": pick([None, 1]), "amount": pick(amounts[key % 5]), "label": pick(labels[key % 4])}
        for key in range(2, 17)
        for _ in range(3 if key == 6 else 30)
    ]
    Random(0).shuffle(source)
    world.orders(rows[:60], rows[60:], schema=SCHEMA)
    monkeypatch.setattr(source_values, "UNIT_ROWS", 256)
    monkeypatch.setattr(matcher, "BUCKET_ROWS", 200)
    monkeypatch.setattr(repeats, "_SLICE_PAIRS", 20)
    monkeypatch.setattr(repeats, "_SLICE_BYTES", 1)

    def outcome():
        made = prepared(world, pa.Table.from_pylist(source), version="v", **request_)
        lists = [listed(world, name) for name in (receipt.FILL, receipt.REFUSALS, receipt.UNMATCHED)]
        lists.append([(row["id"], row["v"], row["column"]) for row in listed(world, receipt.CONFLICTS)])
        return {name: getattr(made, name) for name in COUNTS}, [sorted(map(str, found)) for found in lists]

    reduced = outcome()
    monkeypatch.setattr(matcher, "few_and_many", lambda source: (source, source.clear()))
    assert reduced == outcome()
    assert all(reduced[0][name] for name in ("rows_to_fill", "conflicted_versions_by_column", "other_version_only"))


@pytest.mark.parametrize(
    ("labels", "request_", "most", "conflict"),
    [
        (["a"] * 300, {}, 1, None),
        (["a"] * 299 + [None], {}, 2, ["a", None]),
        ([str(n) for n in range(300)], {}, 4, ["0", "1", "2", "3"]),
        (["a", "A"] * 150, {"set": "label = upper(source.label)"}, 2, None),
        (["a", "A"] * 149 + ["a", "b"], {"set": "label = upper(source.label)"}, 3, ["A", "A", "B"]),
    ],
)
def test_a_row_meets_few_of_its_source_rows(world, monkeypatch, labels, request_, most, conflict):
    world.orders([{"id": 1}] * 50, schema=SCHEMA)
    sizes, decide = [], rules.decide
    monkeypatch.setattr(rules, "decide", lambda rows, **rest: sizes.append(len(rows)) or decide(rows, **rest))
    made = prepared(world, {"id": [1] * 300, "label": labels}, **request_)
    assert (sum(sizes), made.values_unmatched, made.rows_to_fill) == (50 * most, 0, 0 if conflict else 50)
    assert [row["values"] for row in listed(world, receipt.CONFLICTS)] == ([conflict] if conflict else [])


def test_other_nans_do_not_hide_a_conflict(world):
    world.orders([{"id": 1}], schema=pa.schema({"id": INT, "x": pa.float64(), "xs": pa.list_(pa.float64())}))
    numbers = [*(np.array([np.nan]).view(np.int64) + np.arange(9)).view(np.float64), 1.0]
    made = prepared(world, {"id": [1] * 10, "x": numbers, "xs": [[number] for number in numbers]})
    assert made.conflicted_versions_by_column == {"x": 1, "xs": 1}


def test_a_formula_tells_source_rows_apart_by_cells_of_any_type(world):
    cells = {
        "large": pa.array([2**64 - 1, 2**64 - 2], pa.uint64()),
        "zero": pa.array([0.0, -0.0]),
        "wait": pa.array([datetime.timedelta(1), datetime.timedelta(2)]),
        "nested": pa.array([[{"n": 2**64 - 1}], [None]], pa.list_(pa.struct({"n": pa.uint64()}))),
        "coded": pa.array(["a", "b"]).dictionary_encode(),
        "flag": pa.array([False, None]),
    }
    world.orders([{"id": key} for key in range(len(cells) + 1)], schema=SCHEMA)
    keys = np.repeat(np.arange(len(cells) + 1), 9)
    is_last = np.arange(len(keys)) % 9 == 8
    source = {name: two.take((is_last & (keys == key)).astype(int)) for key, (name, two) in enumerate(cells.items())}
    text = ", ".join(f"source.{name}::VARCHAR" for name in cells)
    made = prepared(world, {"id": keys, **source}, set=[f"label = concat({text})", "amount = random() * 1e15 // 1"])
    assert made.conflicted_versions_by_column == {"label": len(cells), "amount": len(cells) + 1}


def test_only_a_formula_over_very_many_different_pairs_is_refused(world, monkeypatch):
    world.orders([{"id": 1}] * 20, schema=SCHEMA)
    monkeypatch.setattr(repeats, "_MOST_PAIRS_OF_A_BUCKET", 50)
    source = {"id": [1] * 20, "amount": range(20)}
    assert prepared(world, source).conflicts == 1
    with pytest.raises(Refused, match="very many rows and on 20 source rows that differ"):
        prepared(world, source, set="amount = id + source.amount")
