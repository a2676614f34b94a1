"""A fill of a random table against a model of its rules. CASES=200 runs that many."""

import os
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.transforms import IdentityTransform, TruncateTransform

from fill_assets.engine.prepare import gather, matching
from tests.support import other_writer, readers
from tests.support.any_type import KEY_TYPES, random_type, random_value


def model(row, copies, key, version, columns, overwrite):
    """Values are compared by their repr, which tells 0.0 from -0.0 and takes NaN for itself."""
    keyed = all(row[name] is not None for name in key)
    same_version = [copy for copy in copies if keyed and all(copy[name] == row[name] for name in (*key, *version))]
    result = dict(row)
    for name in columns:
        agree = len({repr(copy[name]) for copy in same_version}) == 1
        if agree and same_version[0][name] is not None and (row[name] is None or name in overwrite):
            result[name] = same_version[0][name]
    return result


def as_table(rows, schema):
    return pa.table([pa.array([row[field.name] for row in rows], field.type) for field in schema], schema)


def paths(world):
    return {task.file.file_path for task in world.table.scan().plan_files()}


@pytest.mark.parametrize("seed", range(int(os.environ.get("CASES", "12"))))
def test_the_fill_equals_the_model_and_is_audited_and_undone(world, monkeypatch, seed):
    random = Random(seed)
    key, version, columns = ["k0", "k1"][: random.randint(1, 2)], ["v"][: random.randint(0, 1)], ["a", "b", "c"]
    overwrite = random.sample(columns, random.randint(0, 2))
    types = {name: random.choice(KEY_TYPES) for name in (*key, *version)} | {n: random_type(random) for n in columns}
    schema = pa.schema({**types, "part": pa.int32(), "carried": random_type(random)})
    for module in (matching, gather):
        monkeypatch.setattr(module, "BUCKET_ROWS", random.choice([2, 7, 1000]))

    def drawn(names):
        return {n: random_value(random, schema.field(n).type, 0.6 if n in columns else 0.15) for n in names}

    world.orders(schema=schema)
    transform, rows = random.choice([None, IdentityTransform(), TruncateTransform(10)]), []
    for number in range(random.randint(1, 4)):
        if transform and number == 1:
            world.table.update_spec().add_field("part", transform).commit()
        lacking, part = random.sample(columns, random.randint(0, 2)), random.choice([None, 10, 20])
        file = [drawn(schema.names) | dict.fromkeys(lacking) | {"part": part} for _ in range(random.randint(2, 14))]
        partition = [part] if transform and number else []
        earlier = paths(world)
        world.add_file(as_table(file, schema).drop_columns(lacking), partition, row_group_size=random.choice([3, 99]))
        if deleted := random.sample(range(len(file)), random.choice([0, 1, len(file) - 1])):
            [added] = paths(world) - earlier
            other_writer.delete_places(world.table, [(added, position) for position in deleted])
        rows += [row for position, row in enumerate(file) if position not in deleted]

    copies = [drawn(types) | {name: row[name] for name in (*key, *version)} for row in random.choices(rows, k=6)]
    copies = [copy | {"a": random_value(random, types["a"], 0)} for copy in copies]
    copies += [copies[0], drawn(types), drawn(types)]
    pq.write_table(as_table(copies, pa.schema(types)), "values.parquet", row_group_size=4)
    before, expected = (
        readers.duckdb_rows(world.table),
        [model(r, copies, key, version, columns, overwrite) for r in rows],
    )
    assert before == readers.duckdb_spelling(as_table(rows, schema))

    receipt = world.prepare(values="values.parquet", key=key, version=version, overwrite=overwrite)
    world.write(batch_bytes=random.choice([1, None]), accept_drift=True)
    assert readers.duckdb_rows(world.table) == readers.duckdb_spelling(as_table(expected, schema))
    assert receipt.rows_to_fill == sum(repr(new) != repr(old) for new, old in zip(expected, rows, strict=True))
    assert receipt.null_keys == sum(any(row[name] is None for name in key) for row in rows)
    assert [str(verdict) for verdict in world.audit() if not verdict.passed] == []

    if random.random() < 0.5:
        world.expire()
    for batch in world.journal.batches():
        world.undo(batch)
    assert readers.duckdb_rows(world.table) == before
