"""Expressions that compare the cells of a file without types."""

from pathlib import Path

import pyarrow as pa
import pytest

from fill_assets import FillError, backfill

TWO_READINGS = [
    "greatest(source.a, source.b)",
    "least(trim(source.a), source.b)",
    "if(source.a > source.b, 'a', 'b')",
    "if(source.a BETWEEN '1' AND '10', 'in', 'out')",
    "if(source.day < '10/01/2024', 'early', 'late')",
    "list_max([source.a, source.b])",
    "list_transform([1], lambda n: greatest(source.a, source.b))[1]",
    "CASE source.b WHEN source.ten THEN 'same' ELSE 'other' END",
    "nullif(source.b, source.ten)",
]
ONE_READING = {
    "greatest(source.a::INTEGER, source.b::INTEGER)::VARCHAR": "10",
    "greatest(source.a::VARCHAR, source.b::VARCHAR)": "9",
    "greatest(source.word, 'pear')": "plum",
    "if(length(source.b) > 1, 'long', 'short')": "long",
    "if(strptime(source.day, '%d/%m/%Y') < DATE '2024-01-10', 'early', 'late')": "early",
    "if(source.a = '9' AND source.b <> country, 'yes', 'no')": "yes",
    "nullif(source.a || source.b, '')": "910",
}


@pytest.fixture
def forecast(world):
    world.orders([(1, "DE")])
    Path("values.csv").write_text("order_id,a,b,ten,day,word\n1,9,10,10.0,9/01/2024,plum\n")

    def run(expression, values="values.csv"):
        return backfill(world.table, values, key="order_id", set={"note": expression}, dry_run=True).sample[0]["after"]

    return run


def test_a_comparison_that_could_be_of_numbers_or_dates_is_refused_with_the_cast(forecast):
    for expression in TWO_READINGS:
        with pytest.raises(FillError, match=r"Cast each side, as in source\.\w+::DOUBLE"):
            forecast(expression)


@pytest.mark.system
def test_a_comparison_with_one_reading_is_made(forecast):
    assert {expression: forecast(expression) for expression in ONE_READING} == ONE_READING
    assert forecast(TWO_READINGS[0], pa.table({"order_id": [1], "a": ["9"], "b": ["10"]})) == "9"
