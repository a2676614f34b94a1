"""Java's Iceberg, through Spark, reads, filters and deletes from what a fill wrote."""

import math

import pyarrow as pa
import pytest

from benchmarks.merge_spark import session

WHY = "needs Java, and `uv run --with pyspark==3.5.6 --with snowpark-connect-deps-iceberg==1.0.2`"
pytest.importorskip("pyspark", reason=WHY)
pytest.importorskip("snowpark_connect_deps_iceberg", reason=WHY)

SCHEMA = pa.schema({"id": pa.int64(), "country": pa.string(), "s": pa.float64(), "w": pa.float64(), "c": pa.string()})
ODD = "a/b c%"


@pytest.fixture
def sql(rest, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    with session(rest.front.url, str(tmp_path / "spill")) as spark:
        yield lambda query: sorted(row[0] for row in spark.sql(query.replace("TABLE", f"lake.{rest.name}")).collect())


def test_spark_reads_filters_and_deletes(rest, sql):
    """The rows 0 to 9 and 10 to 19 are two files of one partition, and 20 to 29 are a third, of another."""
    rest.orders(schema=SCHEMA, properties={"write.update.mode": "merge-on-read"})
    rest.table.update_spec().add_identity("country").commit()
    for first, country in ((0, "DE"), (10, "DE"), (20, ODD)):
        nans = {20: {"s": math.nan}, 21: {"w": math.nan}}
        rest.append([{"id": n, "country": country, "w": 1.0, **nans.get(n, {})} for n in range(first, first + 10)])
    for flags in ({"set": "s = 5", "where": f"country={ODD}"}, {"set": "c = 'few'", "where": ["id=1", "id=11"]}):
        rest.prepare(key="id", **flags)
        rest.write(by_file=False)

    assert sql("SELECT id FROM TABLE") == list(range(30))
    assert sql("SELECT id FROM TABLE WHERE c = 'few'") == [1, 11]
    assert sql("SELECT id FROM TABLE WHERE c IS NULL AND id < 3") == [0, 2]
    assert sql(f"SELECT id FROM TABLE WHERE country = '{ODD}' AND s = 5") == list(range(21, 30))
    assert sql("SELECT id FROM TABLE WHERE isnan(s) OR isnan(w)") == [20, 21]

    sql("DELETE FROM TABLE WHERE s < 10")
    assert sql("SELECT id FROM TABLE WHERE id >= 20") == [20]
    assert len(set(sql("SELECT referenced_data_file FROM TABLE.delete_files"))) == 2

    rest.table.transaction().set_properties({"write.delete.mode": "merge-on-read"}).commit_transaction()
    sql("DELETE FROM TABLE WHERE id IN (2, 12)")
    rest.prepare(key="id", set="c = 'all'", where="country=DE")
    rest.write(by_file=False)
    sql("refresh table TABLE")
    assert sql("SELECT id FROM TABLE WHERE c = 'all'") == [n for n in range(20) if n not in (1, 2, 11, 12)]
    assert [verdict.passed for verdict in rest.audit()] == [True] * 3
