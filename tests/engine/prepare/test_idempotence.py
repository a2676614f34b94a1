"""A fill is repeatable unless its expressions, applied to their own results, would change them again."""

import pyarrow as pa
import pytest

from fill_assets.engine.prepare.composite_source import CompositeSource
from fill_assets.engine.prepare.gather import gather
from fill_assets.engine.prepare.table_rows import TableRows
from fill_assets.engine.sources.function.formula import Functions
from fill_assets.engine.spool import Scratch
from fill_assets.reporter import Reporter
from fill_assets.request import Request
from tests.engine.sources.test_exported_values import TEXT, saved, table_of


@pytest.mark.system
def test_it_is_decided_from_the_data(world, tmp_path):
    table_of(world, id=[1, 2], price=[0, 5], email=["A@x", None], a=pa.nulls(2, TEXT), b=pa.nulls(2, TEXT))
    state = world.catalog.load()
    for number, (repeatable, flags) in enumerate(
        [
            (False, {"set": "price = price * 100", "overwrite": "price"}),
            (False, {"set": "price = price * 1_000_000_000_000", "overwrite": "price"}),
            (False, {"set": "a = now()::TEXT", "overwrite": "a"}),
            (False, {"set": "a = random()::TEXT", "overwrite": "a"}),
            (False, {"set": ["a = 'x'", "b = a"]}),
            (False, {"set": "email = CASE WHEN email IS NULL THEN 'x' END", "overwrite": "email"}),
            (True, {"set": "price = price * 100", "overwrite": "price", "where": "id=1"}),
            (True, {"set": "price = price * 100"}),
            (True, {"set": "price = price / 2", "overwrite": "price"}),  # 2.5 is refused, so 5 stays.
            (True, {"set": "email = lower(email)", "overwrite": "email"}),
            (True, {"set": "email = NULL", "overwrite": "email"}),
            (True, {"set": "price = 7", "overwrite": "price"}),
            (True, {"set": "a = concat(a, random())"}),
            (True, {"from": saved("v.csv", "id,price\n1,3\n"), "key": "id", "overwrite": "price"}),
        ]
    ):
        request, scratch = Request.of(flags), tmp_path / str(number)
        scratch.mkdir()
        values = CompositeSource(Functions()).open(state, request, scratch)
        gathered = gather(TableRows(state, values.spec.where), values, Scratch(scratch), Reporter())
        assert gathered.idempotent == repeatable, flags
