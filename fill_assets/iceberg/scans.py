"""A pyiceberg scan as a stream of rows.

pyiceberg's own reader holds whole files in memory, and reads a NULL list of structs as an empty one.
"""

import sys
from collections.abc import Iterator

import pyarrow as pa
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.expressions.visitors import bind, extract_field_ids
from pyiceberg.io.pyarrow import expression_to_pyarrow
from pyiceberg.manifest import ManifestContent
from pyiceberg.table import DataScan, ManifestGroupPlanner, StaticTable

from fill_assets import secrecy
from fill_assets.errors import UsageError, first_line
from fill_assets.iceberg.metadata_cache import MetadataCache
from fill_assets.iceberg.projection import conform, every_id
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.store import Store
from fill_assets.iceberg.table_state import TableState


def scanned(scan: DataScan) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    secrecy.learn(scan.io.properties)
    name = scan.table_identifier or ("the scanned table",)
    table = StaticTable(name, scan.table_metadata, "", scan.io, NoopCatalog("scan"))
    try:
        whole = scan.update(selected_fields=("*",)).projection()
        schema, bound = scan.projection().as_arrow(), bind(whole, scan.row_filter, scan.case_sensitive)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The scan cannot be read ({first_line(error)}). Correct its columns or its filter.") from None
    state = TableState(table, Store(scan.io, lambda: scan.io), scan.snapshot(), MetadataCache(), planned=whole)
    state.require_readable()
    tested = extract_field_ids(bound)
    columns = {*schema.names, *(field.name for field in state.arrow_schema if tested.intersection(every_id(field)))}

    def batches() -> Iterator[pa.RecordBatch]:
        left = sys.maxsize if scan.limit is None else scan.limit
        for path in _paths_in_reach(scan, state):
            for _, batch in read_rows(state, state.data_files[path], state.live(path), columns):
                rows = pa.table(batch)
                rows = rows if bound == AlwaysTrue() else rows.filter(expression_to_pyarrow(bound, whole))
                for kept in rows.slice(0, left).to_batches():
                    cells = [conform(kept[f.name], state.arrow_schema.field(f.name).type, f.type) for f in schema]
                    yield pa.record_batch(cells, schema)
                if (left := left - rows.num_rows) <= 0:
                    return

    return schema, batches()


def _paths_in_reach(scan: DataScan, state: TableState) -> list[str]:
    """The data files that the filter allows, each once.

    pyiceberg is shown no deletes, since it refuses equality deletes. A server is not asked, since it may split files.
    """
    manifests = [manifest for manifest in state.files.manifests if manifest.content == ManifestContent.DATA]
    planner = ManifestGroupPlanner(scan.table_metadata, scan.io, scan.row_filter, scan.case_sensitive, scan.options)
    return [task.file.file_path for task in planner.plan_files(manifests)]
