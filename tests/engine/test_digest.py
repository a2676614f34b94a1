import numpy as np
import pyarrow as pa

from fill_assets.engine.digest import digest_cells, fingerprint
from fill_assets.engine.reconcile.difference import digest_rows_by


def digest(*cells):
    return digest_cells([(field, pa.array([value], kind)) for field, value, kind in cells], 1).tolist()[0]


def test_the_stored_digest_is_pinned_to_xxh3():
    assert digest((0, "", pa.string())) == 0x2D06800538D394C2, "XXH3-64's published value for no input and seed 0"
    assert digest((1, "a", pa.string()), (2, 7, pa.int32())) == 14113139528872484464
    assert fingerprint(np.array([1, 2], np.uint64)) == 3631113735813601903


def test_the_first_definition_is_pinned_too():
    columns = [pa.array(["a"]).dictionary_encode(), pa.array([7], pa.int32())]
    fields = [pa.field(str(n), c.type, metadata={"PARQUET:field_id": str(n)}) for n, c in enumerate(columns, 1)]
    assert digest_rows_by(1, pa.record_batch(columns, pa.schema(fields))).tolist() == [6745796189466686020]


def test_null_differs_from_empty_and_a_value_belongs_to_its_column():
    assert digest((1, None, pa.string())) != digest((1, "", pa.string()))
    assert digest((1, "a", pa.string()), (2, "b", pa.string())) != digest((1, "b", pa.string()), (2, "a", pa.string()))


def test_promoting_a_type_changes_no_digest():
    assert digest((1, 7, pa.int32()), (2, 0.5, pa.float32())) == digest((1, 7, pa.int64()), (2, 0.5, pa.float64()))


def test_a_cell_moved_to_another_row_changes_the_fingerprint():
    ids = pa.array(["x", "y"])
    here, there = (digest_cells([(1, ids), (2, pa.array(cells))], 2) for cells in (["v", None], [None, "v"]))
    assert fingerprint(here) != fingerprint(there)
