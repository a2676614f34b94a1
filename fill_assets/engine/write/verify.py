"""Checks before the commit. What the new files must hold is worked out here without the writer's apply step."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fill_assets.comments.record.columns import ATTACHMENTS, DATE, ID
from fill_assets.engine.digest import VERSION, Digests, digest_cells, digest_rows, joined
from fill_assets.engine.journal.build import PREIMAGE_SCHEMA
from fill_assets.engine.prepare.fill_file import HELD, POSITION
from fill_assets.engine.prepare.matching import stated_bits
from fill_assets.engine.prepare.receipt import PREPARE_AGAIN
from fill_assets.engine.verdict import NOTHING_COMMITTED, CheckFailed, Verdict
from fill_assets.engine.write.apply import Aligned
from fill_assets.engine.write.sink import Sink
from resources.catalog.new_file import NewFile
from resources.catalog.projection import field_id
from resources.catalog.rows import read_rows
from resources.catalog.state import TableState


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

    def add(self, aligned: Aligned) -> pa.RecordBatch:
        """Take in source rows and their planned changes; return their pre-image."""
        batch, at, changes = aligned.rows.batch, aligned.at, aligned.changes
        replaced = changes[HELD] if ATTACHMENTS in self._columns else pa.nulls(len(at), pa.string())
        _require_as_prepared(aligned, self._columns, replaced)
        ids = {name: field_id(batch.schema.field(name)) or 0 for name in self._columns}
        digests = digest_rows(batch)
        before = digests[at]
        after = before + digest_cells(((ids[name], changes[name]) for name in self._columns), len(at))
        if ATTACHMENTS in ids:
            after -= digest_cells([(ids[ATTACHMENTS], replaced)], len(at))
            self.nulls[ATTACHMENTS] += len(at) - replaced.null_count
        digests[at] = after
        self._digests.append(digests)
        self.changed += len(at)
        self.nulls.update(_nulls(batch))
        self.nulls.subtract({name: len(at) - changes[name].null_count for name in self._columns})
        filled = stated_bits(changes, self._columns)
        return pa.record_batch(
            [changes[ID], changes[DATE], changes[POSITION], before, after, filled, replaced], PREIMAGE_SCHEMA
        )


def require_read_back(
    sink: Sink,
    state: TableState,
    outputs: list[NewFile],
    expected: Digests,
    nulls: Counter[str] | None = None,
    version: int = VERSION,
) -> None:
    """Read the new files from storage: they must hold exactly the expected rows, in order."""
    seen, found_nulls = 0, Counter[str]()
    for output in outputs:
        for _, batch in sink.watched(read_rows(state, output.entry())):
            digests = digest_rows(batch, version)
            wanted = expected[seen : seen + len(digests)]
            if not np.array_equal(digests, wanted):
                index = int(np.argmax(np.append(digests[: len(wanted)] != wanted, True)))
                found = f"a row that differs or is out of place, {batch[ID][index].as_py()!r}"
                raise CheckFailed(Verdict("digest", False, "the source rows as planned", found, NOTHING_COMMITTED))
            seen += len(digests)
            found_nulls.update(_nulls(batch))
    Verdict.compare("count", f"{len(expected):,} rows written", f"{seen:,} rows written", NOTHING_COMMITTED).require()
    if nulls is not None:
        left, found_left = (dict(sorted((+counts).items())) for counts in (nulls, found_nulls))
        Verdict.compare("count", f"NULLs {left}", f"NULLs {found_left}", NOTHING_COMMITTED).require()


def _nulls(batch: pa.RecordBatch) -> dict[str, int]:
    return {name: column.null_count for name, column in zip(batch.schema.names, batch.columns, strict=True)}


def _require_as_prepared(aligned: Aligned, columns: Sequence[str], replaced: pa.Array) -> None:
    """A row is changed only where its id, its date and each cell to be written are what prepare saw."""
    batch, at, changes = aligned.rows.batch, aligned.at, aligned.changes

    def require(name: str, as_prepared: pa.Array) -> None:
        if as_prepared.false_count:
            found = f"another {name} in the row of {changes[ID][pc.index(as_prepared, False).as_py()].as_py()!r}"
            remedy = f"{NOTHING_COMMITTED} {PREPARE_AGAIN}"
            raise CheckFailed(Verdict("as_prepared", False, "the rows that prepare saw", found, remedy))

    def same(held: pa.Array, seen: pa.Array) -> pa.Array:
        return pc.coalesce(pc.equal(held, seen.cast(held.type)), pc.and_(held.is_null(), seen.is_null()))

    for name in (ID, DATE):
        require(name, same(batch[name].take(at), changes[name]))
    for name in columns:
        if changes[name].null_count < len(at):
            if name == ATTACHMENTS:
                as_prepared = same(batch[name].take(at), replaced)
            else:
                as_prepared = batch[name].is_null().take(at)
            require(name, pc.or_(as_prepared, changes[name].is_null()))
