"""Each of apache/parquet-testing's files gains a column, and every other column reads as it did, or it is refused."""

import shutil
from contextlib import suppress

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.io.pyarrow import _pyarrow_to_schema_without_ids
from pyiceberg.types import IntegerType

from fill_assets.engine.cells import same, single
from resources.errors import Refused
from resources.parquet import splice
from resources.parquet.compact import NotUnderstood
from resources.parquet.footer import Footer
from tests.support import readers
from tests.support.minio import REPOSITORY

FOLDER = REPOSITORY.parent / "shared" / "parquet-files"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"{FOLDER} is not beside this checkout")
EVERY_FILE = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.parquet")), ids=lambda path: path.stem)

NO_ICEBERG_TYPE = set()
REFUSED = {}
WRITTEN_AS_ROWS = {}


def readings(world, path, names):
    """Each reader that can read the file at all: of the file itself, and of the table."""
    listed, found = ", ".join(f'"{name}"::VARCHAR' for name in names), {}
    for name, read in {
        "pyarrow": lambda: pq.read_table(path, columns=names, coerce_int96_timestamp_unit="us"),
        "DuckDB": lambda: duckdb.execute(f"SELECT {listed} FROM read_parquet(?)", [str(path)]).to_arrow_table(),
        "DuckDB's Iceberg": lambda: (
            pa.Table.from_pylist(readers.duckdb_rows(world.table))
            .select(names)
            .sort_by([(n, "ascending") for n in names])
        ),
        "iceberg-rust": lambda: readers.rust_table(world.table).select(names),
    }.items():
        with suppress(Exception):
            found[name] = read()
    return found


def gain_a_column(world):
    world.prepare(set="gained = 7")
    world.write()


def alike(one, other):
    return all(same(single(a), single(b).cast(a.type)).all() for a, b in zip(one.columns, other.columns, strict=True))


@EVERY_FILE
def test_it_gains_a_column(world, path):
    try:
        stored = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").schema_arrow
        schema = _pyarrow_to_schema_without_ids(stored, downcast_ns_timestamp_to_us=True)
        world.orders(schema=schema, location=f"file://{world.root}/table")
    except Exception:
        assert path.stem in NO_ICEBERG_TYPE
        return
    with world.table.transaction() as change:
        change.set_properties({"schema.name-mapping.default": world.table.schema().name_mapping.model_dump_json()})
    world.register(f"file://{shutil.copy(path, world.root)}")
    before = readings(world, path, stored.names)
    world.table.update_schema().add_column("gained", IntegerType()).commit()
    if path.stem in REFUSED:
        with pytest.raises(Refused, match=REFUSED[path.stem]):
            gain_a_column(world)
        return
    gain_a_column(world)
    line = world.journal.batches()[0].last
    [new] = (name.removeprefix("file://") for name in line.new_files)
    assert (path.stem in {*NO_ICEBERG_TYPE, *REFUSED}, *line.ways.values()) == (
        False,
        WRITTEN_AS_ROWS.get(path.stem, "copied"),
    )
    after = readings(world, new, stored.names)
    assert [reader for reader in before if not (reader in after and alike(before[reader], after[reader]))] == []
    assert set(pq.read_table(new, columns=["gained"])[0].to_pylist()) == {7}
    assert [str(verdict) for verdict in world.audit() if verdict.conclusive and not verdict.passed] == []
    print(path.stem, sorted(before))


@EVERY_FILE
def test_its_chunks_are_copied_in_another_order_or_it_is_not_understood(path, tmp_path):
    with path.open("rb") as source, (tmp_path / "copy").open("wb") as out:
        try:
            footer = Footer.read(source)
        except NotUnderstood:
            assert path.stem in {*WRITTEN_AS_ROWS, *REFUSED}
            return
        writer = splice.Writer(out, footer, footer.columns[::-1])
        for group in range(len(footer.groups)):
            writer.add_group([splice.Part(source, footer, group, column) for column in footer.columns[::-1]])
        writer.close()
    original, copy = (pq.read_table(p, coerce_int96_timestamp_unit="us") for p in (path, tmp_path / "copy"))
    assert copy.column_names == original.column_names[::-1]
    assert alike(original, copy.select(original.column_names))
