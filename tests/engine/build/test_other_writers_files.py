"""Each of apache/parquet-testing's files gains a column, and every other column reads as it did, or it is refused."""

import shutil
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.io.pyarrow import _pyarrow_to_schema_without_ids
from pyiceberg.types import IntegerType

from fill_assets.engine.cells import same, single
from fill_assets.errors import Refused
from fill_assets.iceberg.projection import field_id
from fill_assets.parquet import splice
from fill_assets.parquet.compact import NotUnderstood
from fill_assets.parquet.footer import Footer
from tests.support import readers
from tests.support.minio import REPOSITORY

FOLDER = REPOSITORY.parent / "shared" / "parquet-files"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"{FOLDER} is not beside this checkout")
EVERY_FILE = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.parquet")), ids=lambda path: path.stem)

NO_ICEBERG_TYPE = {"null_list"}
REFUSED = {"column_chunk_key_value_metadata": "has 0 rows"}
WRITTEN_AS_ROWS = {
    **dict.fromkeys(["old_list_structure", "repeated_no_annotation", "repeated_primitive_no_list"], "old layout"),
    "nested_structs.rust": "a type that Iceberg lacks",
}


def readings(world, path, names):
    """What each reader that can read it at all makes of the file itself, and of the table.

    DuckDB leaves the zone off a timestamp that is in UTC by the oldest annotation, so no zone is compared.
    """
    listed, found = ", ".join(f"""replace("{name}"::VARCHAR, '+00', '') AS "{name}" """ for name in names), {}
    ordered = [(name, "ascending") for name in names]
    for name, read in {
        "pyarrow": lambda: pq.read_table(path, columns=names, coerce_int96_timestamp_unit="us"),
        "DuckDB": lambda: (
            readers.duckdb()
            .execute(f"SELECT {listed} FROM read_parquet(?)", [str(path)])
            .to_arrow_table()
            .sort_by(ordered)
        ),
        "DuckDB's Iceberg": lambda: pa.Table.from_pylist(
            readers.duckdb_rows(world.table), pa.schema(dict.fromkeys(names, pa.string()))
        ).sort_by(ordered),
        "iceberg-rust": lambda: readers.rust_table(world.table).select(names),
    }.items():
        try:
            found[name] = read()
        except Exception:
            readers.duckdb.cache_clear()  # Some of these files end DuckDB's session.
    return found


def gain_a_column(world):
    world.prepare(set="gained = 7")
    world.write()


def alike(one, other):
    with suppress(pa.ArrowException):
        return all(
            same(single(a), single(b).cast(a.type)).all() for a, b in zip(one.columns, other.columns, strict=True)
        )


def table_of(world, path):
    """A file with a field id of its own gets a table in which its column has that id."""
    stored = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").schema_arrow
    earlier = [pa.field(f"earlier{n}", pa.int32()) for n in range(1, field_id(stored.field(0)) or 1)]
    schema = _pyarrow_to_schema_without_ids(pa.schema([*earlier, *stored]), downcast_ns_timestamp_to_us=True)
    world.orders(schema=schema, location=f"file://{world.root}/table")
    with world.table.transaction() as change:
        change.set_properties({"schema.name-mapping.default": world.table.schema().name_mapping.model_dump_json()})
    world.register(f"file://{shutil.copy(path, world.root)}")
    return stored.names


@EVERY_FILE
@pytest.mark.system
def test_it_gains_a_column(world, path):
    """Through a name mapping, the Iceberg readers get some nested columns wrong. Field ids may only put them right."""
    if path.stem in NO_ICEBERG_TYPE:
        with pytest.raises(ValueError, match="not supported in Iceberg"):
            table_of(world, path)
        return
    before = readings(world, path, names := table_of(world, path))
    world.table.update_schema().add_column("gained", IntegerType()).commit()
    if path.stem in REFUSED:
        with pytest.raises(Refused, match=REFUSED[path.stem]):
            gain_a_column(world)
        return
    gain_a_column(world)
    line = world.journal.batches()[0].last
    [new], [way] = (name.removeprefix("file://") for name in line.new_files), line.ways.values()
    assert WRITTEN_AS_ROWS.get(path.stem, "copied") in way

    after, of_the_file = readings(world, new, names), {"iceberg-rust": "pyarrow", "DuckDB's Iceberg": "DuckDB"}
    for reader in before:
        assert reader in after, f"{reader} read the file before the fill, and cannot read it now"
        assert any(alike(before[name], after[reader]) for name in {reader, of_the_file.get(reader)} & before.keys()), (
            reader
        )
    assert set(pq.read_table(new, columns=["gained"])[0].to_pylist()) == {7}
    assert [str(verdict) for verdict in world.audit() if verdict.conclusive and not verdict.passed] == []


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
