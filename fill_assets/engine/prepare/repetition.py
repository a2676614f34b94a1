"""Never twice: while a fill that is not idempotent stands in a column, another such fill of that column is refused.

The guard is the column, so it holds however a request is spelled.
"""

from collections.abc import Sequence

from pyiceberg.table.snapshots import Operation

from fill_assets.advice import Advice, Command, Option
from fill_assets.engine.prepare.identity import AlreadyDone, Asked
from fill_assets.engine.sources.values import Values
from fill_assets.errors import Refused
from fill_assets.iceberg.projection import field_id
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import FromFile, Request
from fill_assets.state import applied, fills
from fill_assets.state.applied import Applied
from fill_assets.state.fills import Fill
from fill_assets.state.outcome import FILL_PROPERTY, PREVIEW_PROPERTY, summary_property
from fill_assets.state.receipt import Receipt, all_prepared
from fill_assets.state.spec import FillSpec
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir


def field_ids(state: TableState, spec: FillSpec) -> list[int]:
    schema = spec.view(state).arrow_schema
    return [field_id(schema.field(name)) or 0 for name in spec.columns]


def entry_of(state: TableState, receipt: Receipt, batches: int, finished: bool) -> Applied:
    """The record of a prepare with so many batches in the table, if the first of them is the next commit."""
    return Applied(
        prepare_id=receipt.prepare_id,
        fill=receipt.fill_name,
        request=receipt.fingerprint or "",
        columns=field_ids(state.in_schema(receipt.schema_id), receipt.spec),
        batches=batches,
        finished=finished,
        sequence=state.table.metadata.next_sequence_number(),
        formulas=receipt.formula_digests,
    )


def standing_in(work: WorkDir, state: TableState, spec: FillSpec) -> list[Applied]:
    """The prepares that are not idempotent and have values in these columns, or on their way there. Oldest first."""
    entries = {entry.prepare_id: entry for entry in (*applied.read(state), *_unrecorded(work, state))}
    columns = field_ids(state, spec)
    return [entry for entry in entries.values() if applied.overlap(spec.view(state), columns, entry.columns)]


def _unrecorded(work: WorkDir, state: TableState) -> list[Applied]:
    """What only the work directory knows: a pending commit, a preview that became main, an older release's fill."""
    recorded = {entry.prepare_id for entry in applied.read(state)}
    found = []
    for prepare_id, prepared in all_prepared(work).items():
        receipt = prepared.receipt
        if receipt.table_uuid != state.uuid or receipt.is_idempotent or prepare_id in recorded:
            continue
        batches = fills.batches_of(work, state, receipt)
        count = sum(fills.leaves_cells(batch) or batch.state == "pending" for batch in batches)
        count += sum(_is_back(state, batch) for batch in batches)
        previews = state.with_property(PREVIEW_PROPERTY, prepare_id)
        count += any(preview.snapshot_id in state.ancestors for preview in previews)
        if count:
            found.append(entry_of(state, receipt, count, not fills.rows_left(receipt, batches)))
    return found


def _is_back(state: TableState, batch: Batch) -> bool:
    """An undone batch whose files are whole again. Its undo was rolled back, and the history has expired since."""
    if not (batch.commit and batch.commit.rows_changed and batch.standing == "undone"):
        return False
    files = [state.data_files.get(path) for path in batch.commit.new_files]
    return all(file is not None and len(state.live(file.file_path)) == file.record_count for file in files)


def is_surely_not_idempotent(values: Values, request: Request) -> bool:
    """A function or a table is never tried on its own results, so reading a column that it overwrites decides.

    So it is for a query. With one such as lag(price), a cell that is merely filled bears on other rows too.
    """
    spec = values.spec
    overwritten = {spec.root_of(name) for name in spec.overwrite}
    functions = [formula for formula in values.formulas.values() if formula.is_costly]
    read = {name for function in functions for name in function.reads}
    if values.own_reads & (set(spec.whole.columns) if values.mixes_own_rows else overwritten):
        return True
    is_saved_scan = isinstance(request.source, FromFile) and request.source.is_of_the_table
    return bool(overwritten and (values.is_own or is_saved_scan or overwritten & read))


def is_repeated(standing: Sequence[Applied], asked: Asked) -> bool:
    """A formula that has added up once is not idempotent, whatever it would do to the values that it has left."""
    return any(
        entry.request.startswith(asked.digest) or set(entry.formulas) & set(asked.formula_digests) for entry in standing
    )


def resumable(work: WorkDir, state: TableState, standing: Sequence[Applied], asked: Asked) -> Fill | None:
    """The unfinished fill of this work directory that the same command began, if its values stand in the column."""
    prepare_ids = {entry.prepare_id for entry in standing}
    for fill in reversed(fills.all_fills(work)):
        is_begun = bool(prepare_ids.intersection(fill.prepare_ids)) and not fill.finished
        if not (is_begun and asked.name in (None, fill.name) and asked.is_same_request_as(fill.last)):
            continue
        if any(batch.state == "undone" for _, batch in fill.batches(work, state)):
            continue
        if asked.again and not fill.last.receipt.again:
            if not fills.rows_left(fill.last.receipt, fills.batches_of(work, state, fill.last.receipt)):
                continue
            raise Refused(
                f"The fill {fill.name} is partly written, so some rows would be changed twice and the others once.",
                Advice("Finish it first, with the same command without {}.", Option("again")),
            )
        return fill
    return None


def require_not_done(standing: Sequence[Applied], asked: Asked) -> None:
    """Under the name of a finished fill, the same request does nothing, whichever work directory carried it out."""
    named = [entry for entry in standing if entry.fill == asked.name]
    for last in named[-1:]:
        if last.finished and last.request == asked.fingerprint and asked.has_formulas(last.formulas):
            raise AlreadyDone(last.fill)


def require_no_new_nulls(work: WorkDir, state: TableState, values: Values, name: str) -> None:
    """A finished fill that reads the NULLs that it fills cannot be carried on, so it is done only until rows come."""
    spec = values.spec
    only_filled = set(spec.whole.columns) - {spec.root_of(column) for column in spec.overwrite}
    if values.mixes_own_rows and (read := values.own_reads & only_filled):
        how, way_on = "from other rows", "Leave {} out of the query, and give another {}."
    elif not spec.overwrite and (read := frozenset(values.reads & only_filled)):
        how, way_on = "in an expression", "Fill {} by itself first, and give each fill a new {}."
    else:
        return
    if not _reads_the_same_rows(work, state, values, name):
        columns = ", ".join(sorted(read))
        raise Refused(
            f"The fill {name} has finished, and cannot be carried on for rows that may have come since. It fills "
            f"{columns} and also reads that {how}, so its own results would change what it gives.",
            Advice(way_on, columns, Option("name")),
        )


def require_no_new_rows(work: WorkDir, state: TableState, values: Values, name: str) -> None:
    """A schedule would take "already finished" to mean that the rows which came since are filled too."""
    if not _reads_the_same_rows(work, state, values, name):
        columns = ", ".join(values.spec.overwrite or values.spec.columns)
        raise Refused(
            f"The job {name} has finished, and cannot be carried on for rows that may have come since. It reads "
            f"{columns} and also overwrites that, so a second run could change a cell twice.",
            "Put the results in another column under another name, or stop running the job.",
        )


def _reads_the_same_rows(work: WorkDir, state: TableState, values: Values, name: str) -> bool:
    """The history shows that only the fill and compactions have changed its tables since it was worked out."""
    receipts = (prepared.receipt for prepared in all_prepared(work).values())
    own = (receipt for receipt in receipts if receipt.fill_name == name and not receipt.is_idempotent)
    if (first := next((receipt for receipt in own if fills.batches_of(work, state, receipt)), None)) is None:
        return False
    others = {table: snapshot for table, snapshot in values.snapshots.items() if snapshot != state.snapshot_id}
    if not others.items() <= first.reads_snapshots.items():
        return False
    for snapshot in state.history():
        is_replace = snapshot.summary is not None and snapshot.summary.operation == Operation.REPLACE
        if not (is_replace or summary_property(snapshot, FILL_PROPERTY) == name):
            return False
        if snapshot.parent_snapshot_id == first.snapshot:
            return True
    return False


def require_first(work: WorkDir, standing: Sequence[Applied], spec: FillSpec) -> None:
    """Refuse a fill that is not idempotent, if another has values in one of its columns."""
    if not standing:
        return
    last = standing[-1]
    undo = Command.of("undo", fill=last.fill)
    if last.finished:
        way_on = Advice("{} takes it back.", undo)
    else:
        way_on = Advice(
            "It is partly written or partly undone: {} with the same source and flags resumes it unless an undo has "
            "begun, and {} takes back all of it but the rows that an undo skipped.",
            Command("run"),
            undo,
        )
    if last.prepare_id not in all_prepared(work):
        way_on = Advice("Only the work directory that began it can go on with it, unless it was forgotten. {}", way_on)
    raise Refused(
        f"The fill {last.fill} has changed {', '.join(spec.overwrite or spec.columns)} in a way that adds up when it "
        "is repeated, and so would this one.",
        way_on,
        Advice("To change the cells once more all the same, give {}.", Option("again", True)),
    )
