"""Whether a commit may write delete files. No I/O."""

from fill_assets.iceberg.table_state import TableState
from fill_assets.request import Mode
from fill_assets.state.receipt import Receipt

_PROPERTIES = ("write.update.mode", "write.merge.mode")


def is_copy_on_write(state: TableState, requested: Mode | None, receipt: Receipt | None) -> bool:
    """Choose the mode. Some engines cannot read delete files, so none is written unless the table's readers can."""
    if requested:
        return requested == Mode.COPY_ON_WRITE
    if receipt is not None and receipt.erased:
        return True  # A delete would only hide the value.
    asks_for_deletes = any(
        state.table.properties.get(name, "").strip().lower() == Mode.MERGE_ON_READ for name in _PROPERTIES
    )
    has_deletes = not state.deletes.is_empty
    source_prefers_deletes = receipt is not None and receipt.default_mode == Mode.MERGE_ON_READ
    return not (source_prefers_deletes or asks_for_deletes or has_deletes)
