"""Iceberg tells `code` from `CODE`, and so does a fill."""

import pyarrow as pa
import pytest

from fill_assets.errors import FillError
from tests.engine.sources.test_exported_values import TEXT, column, filled, saved, table_of


@pytest.fixture
def namesakes(world):
    inner = [{"k": "small", "K": "big", "in": {"n": 1}}]
    return table_of(world, id=[1], code=["lower"], CODE=["upper"], s=inner, v=pa.nulls(1, TEXT))


def test_an_expression_reads_the_column_or_field_that_it_names(namesakes):
    parts = """"CODE", code, CODE, s."K", S.k, s['K'], (s).k, struct_extract(s, 'K'), s.in.N, ID, {'a': CODE}.a"""
    expected = "upper lower upper big small big small big 1 1 upper"
    assert filled(namesakes, set=f"v = concat_ws(' ', {parts})")[0] == [expected]


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("v = Code", "could be code or CODE"),
        ("Code = 'a'", "could be code or CODE"),
        ("v = to_json(s)", "differ only in letter case"),
    ],
)
def test_a_name_that_could_be_either_is_refused(namesakes, assignment, words):
    with pytest.raises(FillError, match=words):
        namesakes.prepare(set=assignment)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("v.csv", 'ID,CODE,code,s\n1,A,b,"{""K"": ""C""}"\n'),
        ("v.jsonl", '{"ID": 1, "CODE": "A", "code": "b", "s": {"K": "C"}}'),
    ],
)
def test_a_file_fills_the_column_or_field_that_it_names(namesakes, name, content):
    filled(namesakes, values=saved(name, content), overwrite="code,CODE,s")
    found = [column(namesakes, name)[0] for name in ("code", "CODE", "s")]
    assert found == ["b", "A", {"k": "small", "K": "C", "in": {"n": 1}}]


def test_a_files_column_does_not_stand_in_for_its_namesake(namesakes):
    with pytest.raises(FillError, match="no column named CODE"):
        namesakes.prepare(key="id", values=saved("v.csv", "id,code\n1,a\n"), columns="CODE")
