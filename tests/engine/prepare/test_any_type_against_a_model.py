"""A fill of a random table from each kind of source, against a model of its rules. CASES=200 runs that many."""

import os
from dataclasses import dataclass
from functools import partial
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.transforms import IdentityTransform, TruncateTransform

from fill_assets import executor
from fill_assets.engine import spool
from fill_assets.engine.prepare import gather, matcher
from fill_assets.errors import Refused
from tests.support import other_writer, readers
from tests.support.any_type import KEY_TYPES, random_type, random_value

SOURCES = ["file", "table", "set beside a file", "set", "call"]
GIVEN = {"a": "given_a", "b": "given_b", "s.f": "given_f", "new": "given_new"}
"""For each column to fill, the column of the row or of the copy that a formula takes it from."""
FILTERS = {
    None: lambda row: True,
    "part = 10 OR part IS NULL": lambda row: row["part"] != 20,
    "NOT (part < 15 AND k0 IS NOT NULL)": lambda row: row["part"] == 20 or row["k0"] is None,
}


def a(given_a):
    return given_a


def b(given_b):
    return given_b


def f(given_f):
    return given_f


def new(given_new: str) -> str:
    return given_new


@dataclass
class Model:
    """Values are compared by their repr, which tells 0.0 from -0.0 and takes NaN for itself."""

    source: str
    key: list
    version: list
    overwrite: list
    predicate: str | None
    copies: list
    on_null: str | None

    def filled(self, row):
        result = {**row, "new": None}
        for name, given in GIVEN.items():
            stated = [copy[given] for copy in self.copies_of(row)]
            held = (row["s"] or {}).get("f") if name == "s.f" else result[name]
            if len(set(map(repr, stated))) != 1 or repr(stated[0]) == repr(held):
                continue
            may_blank = self.on_null == "blank"
            if held is None or (name in self.overwrite and (stated[0] is not None or may_blank)):
                value = stated[0] if may_blank else keeping(stated[0], held)
                result |= {"s": {"sibling": None, **(row["s"] or {}), "f": value}} if name == "s.f" else {name: value}
        return result

    def copies_of(self, row):
        if not FILTERS[self.predicate](row):
            return []
        if self.source in ("set", "call"):
            return [row]
        keyed = all(row[name] is not None for name in self.key)
        return [copy for copy in self.copies if keyed and all(copy[n] == row[n] for n in (*self.key, *self.version))]


def keeping(stated, held):
    """Unless NULLs blank, only the fields of a struct that have a value are replaced."""
    if isinstance(stated, dict) and held is not None:
        return {name: keeping(cell, held[name]) for name, cell in stated.items()}
    return held if stated is None else stated


def as_table(rows, schema):
    return pa.table([pa.array([row[field.name] for row in rows], field.type) for field in schema], schema)


def paths(world):
    return {task.file.file_path for task in world.table.scan().plan_files()}


def flags_of(world, source, copies):
    if source == "call":
        return {"call": [f"{name} = {__name__}:{name.removeprefix('s.')}" for name in GIVEN]}
    if source == "set":
        return {"set": [f"{name} = {given}" for name, given in GIVEN.items()]}
    if source == "table":
        other = world.elsewhere("source")
        other.name = "default.source"
        named = copies.rename_columns({"given_a": "a", "given_b": "b", "given_f": "s.f", "given_new": "new"})
        other.create(schema=named.schema).add_file(named, row_group_size=4)
        return {"from_table": other.name}
    if source == "file":
        copies = copies.rename_columns({given: name for name, given in GIVEN.items()})
    pq.write_table(copies, "values.parquet", row_group_size=4)
    formulas = [f"{name} = source.{given}" for name, given in GIVEN.items()]
    return {"values": "values.parquet", "set": None if source == "file" else formulas}


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(int(os.environ.get("CASES", "15"))))
@pytest.mark.system
def test_the_fill_equals_the_model_and_is_audited_and_undone(world, monkeypatch, seed):
    random, source = Random(seed), SOURCES[seed % len(SOURCES)]
    key, version = ["k0", "k1"][: random.randint(1, 2)], ["v"][: random.randint(0, 1)]
    identity = {name: random.choice(KEY_TYPES) for name in (*key, *version)}
    given = {"given_a": random_type(random), "given_b": random_type(random), "given_new": pa.string()}
    given["given_f"] = pa.binary(3) if (kind := random_type(random, 1)) == pa.uuid() else kind
    own = {"a": given["given_a"], "b": given["given_b"], "s": pa.struct({"sibling": pa.int32(), "f": given["given_f"]})}
    schema = pa.schema({**identity, **own, **given, "part": pa.int32()})
    for module in (matcher, gather):
        monkeypatch.setattr(module, "BUCKET_ROWS", random.choice([2, 7, 1000]))
    monkeypatch.setattr(spool, "GROUP", 2 + seed % 3)
    memory = executor.Budget(executor.DEFAULT_MEMORY + [0, 2_000, 10**9][seed % 4 % 3])
    monkeypatch.setattr(executor, "current", partial(executor.Executor, memory))

    def drawn(names):
        return {n: random_value(random, schema.field(n).type, 0.5 if n in own else 0.15) for n in names}

    world.orders(schema=schema)
    transform, rows = random.choice([None, IdentityTransform(), TruncateTransform(10)]), []
    for number in range(random.randint(1, 4)):
        if transform and number == 1:
            world.table.update_spec().add_field("part", transform).commit()
        lacking, part = random.sample(list(own), random.randint(0, 2)), random.choice([None, 10, 20])
        file = [drawn(schema.names) | dict.fromkeys(lacking) | {"part": part} for _ in range(random.randint(2, 14))]
        partition = [part] if transform and number else []
        earlier = paths(world)
        world.add_file(as_table(file, schema).drop_columns(lacking), partition, row_group_size=random.choice([3, 99]))
        if deleted := random.sample(range(len(file)), random.choice([0, 1, len(file) - 1])):
            [added] = paths(world) - earlier
            other_writer.delete_places(world.table, [(added, position) for position in deleted])
        rows += [row for position, row in enumerate(file) if position not in deleted]
    assert readers.duckdb_rows(world.table) == readers.duckdb_spelling(as_table(rows, schema))

    copies = [drawn(given) | {name: row[name] for name in identity} for row in random.choices(rows, k=6)]
    copies += [copies[0], drawn([*identity, *given]), drawn([*identity, *given])]
    copies += [copies[0]] * 5 + [copies[1]] * 5 + [copies[1] | {"given_a": copies[2]["given_a"]}]
    predicate = random.choice([text for text, holds in FILTERS.items() if any(map(holds, rows))])
    overwrite = random.sample(list(GIVEN), random.randint(0, 3))
    on_null = random.choice(["blank", "keep" if source in ("set", "call") else None])
    model = Model(source, key, version, overwrite, predicate, copies, on_null)
    flags = flags_of(world, source, as_table(copies, pa.schema(identity | given)))
    before, expected = [row | {"new": None} for row in rows], list(map(model.filled, rows))
    widened = schema.append(pa.field("new", pa.string()))

    flags |= {"key": key, "version": version, "overwrite": overwrite, "filter": predicate, "on_null": on_null}
    if not any(map(model.copies_of, rows)):
        with pytest.raises(Refused, match="No row of the source matches"):
            world.prepare(add_columns=True, **flags)
        return
    receipt = world.prepare(add_columns=True, **flags)
    world.write(batch_bytes=random.choice([1, None]), accept_drift=True)
    assert readers.duckdb_rows(world.table) == readers.duckdb_spelling(as_table(expected, widened))
    assert receipt.rows_to_fill == sum(repr(new) != repr(old) for new, old in zip(expected, before, strict=True))
    assert receipt.null_keys == sum(any(row[name] is None for name in key) for row in filter(FILTERS[predicate], rows))
    assert [str(verdict) for verdict in world.audit() if not verdict.passed] == []

    if random.random() < 0.5:
        world.expire()
    for batch in world.journal.batches():
        world.undo(batch)
    assert readers.duckdb_rows(world.table) == readers.duckdb_spelling(as_table(before, widened))
