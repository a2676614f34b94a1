"""Checks before the commit. What the new files must hold is worked out here without the writer's apply step."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fill_assets.advice import Advice
from fill_assets.engine.build.apply import Aligned
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.cells import Mask, not_null, same
from fill_assets.engine.digest import Digests, digest_cells, digest_rows, joined
from fill_assets.engine.prepare.fill_file import existing_values, is_changed
from fill_assets.engine.verdict import NOTHING_COMMITTED, CheckFailed, Verdict
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.projection import field_id
from fill_assets.iceberg.rows import read_rows
from fill_assets.iceberg.table_state import TableState
from fill_assets.state.receipt import PREPARE_AGAIN
from fill_assets.state.spec import EXISTING


class Expectation:
    """The digest of each row to be written, and the NULLs that each column must be left with."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        self._digests: list[Digests] = []
        self.nulls: Counter[str] = Counter()
        self.changed = 0

    @property
    def digests(self) -> Digests:
        return joined(self._digests)

    def add(self, aligned: Aligned) -> None:
        """Take in original rows, in the columns that are to be written, and their changes."""
        batch, at, changes = aligned.rows.batch, aligned.at, aligned.changes
        self.nulls.update(_nulls(batch))
        for name in self._columns:
            existing = existing_values(changes, name)
            as_seen = (
                same(batch[name].take(at), existing) if existing.null_count < len(at) else ~not_null(batch[name])[at]
            )
            _require_as_prepared(aligned, name, as_seen | ~is_changed(changes, name))
            self.nulls[name] += changes[name].null_count - existing.null_count
        digests = digest_rows(batch)
        digests[at] += gains(changes, self._columns, batch.schema)
        self._digests.append(digests)
        self.changed += len(at)


def gains(changes: pa.RecordBatch, columns: Sequence[str], schema: pa.Schema) -> Digests:
    """What each change adds to its row's digest."""
    new, existing = (
        [(field_id(schema.field(n)) or 0, changes[prefix + n]) for n in columns if prefix + n in changes.column_names]
        for prefix in ("", EXISTING)
    )
    return digest_cells(new, changes.num_rows) - digest_cells(existing, changes.num_rows)


def require_identity(aligned: Aligned, identity: Sequence[str]) -> None:
    """A row is changed only where its key and its version are what prepare saw."""
    for name in identity:
        cells = aligned.rows.batch[name]
        cells = cells if len(cells) == len(aligned.at) else cells.take(aligned.at)
        _require_as_prepared(aligned, name, same(cells, aligned.changes[name]))


def _require_as_prepared(aligned: Aligned, name: str, as_prepared: Mask) -> None:
    if not as_prepared.all():
        found = f"another {name} at position {aligned.rows.positions[aligned.at[np.argmin(as_prepared)]]} of its file"
        remedy = Advice.joined(NOTHING_COMMITTED, PREPARE_AGAIN)
        raise CheckFailed(Verdict("as_prepared", False, "the rows that prepare saw", found, remedy))


def require_read_back(
    sink: Sink, state: TableState, outputs: list[NewFile], expected: Digests, nulls: Counter[str] | None = None
) -> None:
    """Read the new files from storage: they must hold exactly the expected rows, in order."""

    def batches(output: NewFile) -> Iterator[pa.RecordBatch]:
        return checking_nan_counts(output, (rows.batch for rows in sink.watched(read_rows(state, output.entry()))))

    require_rows((batch for output in outputs for batch in batches(output)), expected, nulls)


def checking_nan_counts(output: NewFile, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Pass on all rows of a new file, in some or all of its columns, and then check its NaN counts against them."""
    found = Counter[int]()
    for batch in batches:
        waiting = list(zip(batch.schema, batch.columns, strict=True))
        while waiting:
            field, cells = waiting.pop()
            if pa.types.is_struct(field.type):
                waiting += zip(field.type, cells.flatten(), strict=True)
            elif (key := field_id(field) or 0) in output.nan_value_counts and pa.types.is_floating(field.type):
                found[key] += int(np.isnan(cells.drop_null().to_numpy()).sum())
        yield batch
    recorded = {key: output.nan_value_counts[key] for key in found}
    counts = "NaN by field id {}".format
    Verdict.compare("count", counts(recorded), counts(dict(found)), NOTHING_COMMITTED).require()


def require_rows(batches: Iterable[pa.RecordBatch], expected: Digests, nulls: Counter[str] | None) -> None:
    seen, found_nulls = 0, Counter[str]()
    for batch in batches:
        digests = digest_rows(batch)
        wanted = expected[seen : seen + len(digests)]
        if not np.array_equal(digests, wanted):
            index = seen + int(np.argmax(np.append(digests[: len(wanted)] != wanted, True)))
            found = f"that row {index:,} of what was written differs or is out of place"
            raise CheckFailed(Verdict("digest", False, "the original rows as planned", found, NOTHING_COMMITTED))
        seen += len(digests)
        found_nulls.update(_nulls(batch))
    Verdict.compare("count", f"{len(expected):,} rows written", f"{seen:,} rows written", NOTHING_COMMITTED).require()
    if nulls is not None:
        left, found_left = (dict(sorted((+counts).items())) for counts in (nulls, found_nulls))
        Verdict.compare("count", f"NULLs {left}", f"NULLs {found_left}", NOTHING_COMMITTED).require()


def _nulls(batch: pa.RecordBatch) -> dict[str, int]:
    return {name: column.null_count for name, column in zip(batch.schema.names, batch.columns, strict=True)}
