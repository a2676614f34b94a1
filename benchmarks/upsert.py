"""The fill as pyiceberg's own `upsert` would write it. Usage: upsert CATALOG_URL TOKEN TABLE FILL"""

import sys

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog

from fill_assets.comments.record.columns import FILL_COLUMNS, ID

if __name__ == "__main__":
    url, token, name, plan = sys.argv[1:]
    table, fill = load_catalog("bench", type="rest", uri=url, token=token).load_table(name), pq.read_table(plan)
    held = table.scan().to_arrow()
    held = held.take(pc.index_in(fill[ID], held[ID].combine_chunks()))
    columns = {c: pc.coalesce(fill[c], held[c]) if c in FILL_COLUMNS else held[c] for c in held.column_names}
    table.upsert(pa.table(columns).cast(held.schema), join_cols=[ID])
