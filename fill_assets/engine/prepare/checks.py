"""Whether a prepare can still be written: its digest, its counts, and its table."""

from fill_assets.advice import Advice, Option
from fill_assets.engine.prepare.batches import originals_of
from fill_assets.engine.prepare.fill_file import FillFile
from fill_assets.engine.sections import differing_parts
from fill_assets.engine.verdict import Verdict
from fill_assets.iceberg.erasure import require_erasable
from fill_assets.iceberg.table_state import TableState
from fill_assets.parquet import stored
from fill_assets.reporter import counted
from fill_assets.state.receipt import DRIFT, DRIFT_FORMAT, FILL, Prepared, Receipt
from fill_assets.state.states import Batch
from fill_assets.storage.files import sha256_of

_FEWEST_COMPARED = 20


def digest_matches(prepared: Prepared, recall: bool = False) -> Verdict:
    path = prepared.file(FILL)
    found = sha256_of(path, recall) if path.exists() else "no file"
    return Verdict.compare(
        "digest", prepared.receipt.fill_sha256, found, Advice("{} has changed. {}", path, prepared.receipt.way_on)
    )


def counts_add_up(prepared: Prepared) -> Verdict:
    """The receipt against fill.parquet's own footer."""
    receipt, fill = prepared.receipt, FillFile(prepared.file(FILL))
    rows = sum(fill.rows_by_file().values())
    cells = {name: fill.count(name) + receipt.blanked_by_column.get(name, 0) for name in receipt.columns}
    in_receipt = {c: receipt.cells_by_column.get(c, 0) + receipt.replaced_by_column.get(c, 0) for c in receipt.columns}
    matched = receipt.catalog_rows - receipt.unread - receipt.other_version_only
    return Verdict(
        "counts_add_up",
        rows == receipt.rows_to_fill <= matched and cells == in_receipt,
        f"{counted(receipt.rows_to_fill, 'row')} and {counted(sum(in_receipt.values()), 'value')}, "
        f"among {counted(matched, 'matched row')}",
        f"{counted(rows, 'row')} and {counted(sum(cells.values()), 'value')}",
        receipt.way_on,
    )


def no_drift(prepared: Prepared) -> Verdict:
    """Fail if most of a column's existing values differ from the source's, since the new ones are then suspect."""
    receipt, expected = prepared.receipt, "values that mostly agree with those that the table holds"
    if receipt.since is not None:  # The new rows alone are no fair sample.
        return Verdict("no_drift", True, expected, "the source that an earlier run of the fill has checked", "")
    for name, compared in receipt.held_compared_by_column.items():
        differing = receipt.held_mismatches_by_column.get(name, 0)
        if compared < _FEWEST_COMPARED or 2 * differing <= compared:
            continue
        examples = stored.read(prepared.file(DRIFT), DRIFT_FORMAT).to_pylist()
        example = next(example for example in examples if example["column"] == name)
        existing, given = differing_parts(example["held"], example["read"])
        found = (
            f"that {differing:,} of {counted(compared, 'compared cell')} of {name} differ; "
            f"for {example['row']} the table holds {existing} and the source gives {given}"
        )
        hint = example["hint"] or "Check the source."
        remedy = Advice("{} To fill only the NULLs all the same, give {}.", hint, Option("accept-drift", True))
        return Verdict("no_drift", False, expected, found, remedy)
    differing = sum(receipt.held_mismatches_by_column.values())
    cells = counted(sum(receipt.held_compared_by_column.values()), "compared cell")
    differ = "differs" if differing == 1 else "differ"
    return Verdict("no_drift", True, expected, f"{differing:,} of {cells} {differ}", "")


def same_table(receipt: Receipt, state: TableState) -> Verdict:
    found = expected = "the table and schema that prepare read"
    if state.uuid != receipt.table_uuid:
        found = f"a table that was rebuilt or is another one (UUID {state.uuid}, was {receipt.table_uuid})"
    elif state.schema.schema_id != receipt.schema_id and not _is_as_planned(receipt, state):
        found = f"a changed schema (id {state.schema.schema_id}, was {receipt.schema_id})"
    return Verdict.compare("snapshot_usable", expected, found, receipt.way_on)


def require_table_takes(receipt: Receipt, state: TableState) -> None:
    """Asked before each build and each commit, since another writer may have changed the table at any time."""
    same_table(receipt, state).require()
    state.require_writable(receipt.spec.whole.columns)
    require_erasable(receipt.view(state), receipt.erased)


def _is_as_planned(receipt: Receipt, state: TableState) -> bool:
    return bool(receipt.added) and state.schema.as_struct() == receipt.view(state).schema.as_struct()


def snapshot_usable(prepared: Prepared, journaled: dict[int, Batch], state: TableState) -> Verdict:
    """Positions stay valid for as long as their files are in the table, whatever else is committed."""
    if not (verdict := same_table(prepared.receipt, state)).passed:
        return verdict
    lines = (batch.commit or batch.pending for batch in journaled.values())
    sent = {path for line in lines if line for path in line.files_kept}
    files_left = {file.path for file in originals_of(prepared)} - sent
    present = sum(path in state.data_files for path in files_left)
    to_change = f"{counted(len(files_left), 'file')} to change"
    found = f"{to_change}, {'all' if present == len(files_left) else present} in the table"
    remedy = Advice("The others were compacted or rewritten. {}", prepared.receipt.way_past_rivals(journaled.values()))
    return Verdict.compare("snapshot_usable", f"{to_change}, all in the table", found, remedy)
