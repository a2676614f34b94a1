"""What a worker is sent, loaded again without a cluster."""

import pickle

import pyarrow as pa
import pytest

from fill_assets import FillError
from fill_assets.engine.sources.sql.expression import Engine, expression


def sent(text):
    schema = pa.schema({"born": pa.timestamp("us"), "localtime": pa.string()})
    return pickle.loads(pickle.dumps(expression(text, schema, None, (Engine(), Engine()))))


@pytest.mark.parametrize(
    "text", ["age(TIMESTAMP '2025-01-31 12:00:00', born)", "born.age(born)", '"localtime"', "'now()'"]
)
def test_an_expression_that_reads_no_clock_is_sent(text):
    assert sent(text).text == text


@pytest.mark.parametrize(
    "text",
    ["NOW()", "CURRENT_DATE", "age(born)", "born + born.age()", "age([born, born][1])", "pg_postmaster_start_time()"],
)
def test_an_expression_that_reads_the_clock_is_not(text):
    with pytest.raises(FillError, match="would differ from worker to worker"):
        sent(text)


def test_a_worker_too_reads_in_the_current_schema_once_an_older_one_is_gone(world):
    state = world.orders([(1, "DE")]).catalog.load().in_schema(99)
    assert pickle.loads(pickle.dumps(state)).schema == state.schema
