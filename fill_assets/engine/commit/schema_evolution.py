"""Adds the columns that a prepare planned, which is the one change that a fill makes to a schema."""

from collections.abc import Callable

from pyiceberg.types import IcebergType, StructType

from fill_assets.engine.prepare.checks import same_table
from fill_assets.errors import Refused
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.new_columns import FieldPath, with_columns
from fill_assets.reporter import Reporter
from fill_assets.state.receipt import Receipt


def add_planned_columns(
    catalog: Catalog, receipt: Receipt, require_lock: Callable[[], None], reporter: Reporter
) -> None:
    """Add the columns only if they get their planned field ids, by which fill.parquet names nested fields."""
    if not receipt.added:
        return
    same_table(receipt, state := catalog.load()).require()
    if state.schema.schema_id != receipt.schema_id:
        return
    planned = receipt.spec.view(state).schema.as_struct()
    columns = {path: _type_at(planned, path) for path in receipt.added}
    if with_columns(state.table, columns).as_struct() != planned:
        raise Refused(f"Columns of {state.name} have been added and dropped since the prepare.", receipt.way_on)
    require_lock()
    catalog.add_columns(state, columns)
    for path, kind in columns.items():
        reporter.say(f"Added the column {'.'.join(path)} to {state.name}, as {kind}.")


def _type_at(kind: IcebergType, path: FieldPath) -> IcebergType:
    for name in path:
        assert isinstance(kind, StructType)
        kind = next(field.field_type for field in kind.fields if field.name == name)
    return kind
