"""Writes the files of an undo by whole rows. Whatever damaged the batch may still be there, so no decoder is trusted.

Old files are copied as bytes. Rows that must be decoded are compared by the second reader in every column.
"""

import shutil

from pyiceberg.manifest import DataFile
from pyroaring import BitMap

from fill_assets.engine.build.second_reader import require_carried
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.build.verify import require_read_back
from fill_assets.engine.commit.proposal import Change
from fill_assets.engine.prepare.batches import is_replaced_whole
from fill_assets.engine.reconcile.difference import file_digests
from fill_assets.engine.undo.by_rows import Returning, Reversal
from fill_assets.engine.verdict import NOTHING_COMMITTED, Verdict
from fill_assets.iceberg.metrics import keep_what_is_borne_out
from fill_assets.iceberg.new_file import NewFile
from fill_assets.iceberg.positions import every
from fill_assets.iceberg.rows import opened, read_rows
from fill_assets.iceberg.store import hash_of
from fill_assets.iceberg.table_state import TableState


def restore(sink: Sink, state: TableState, reversal: Reversal, copy_on_write: bool) -> Change:
    change = Change(net_rows=reversal.net_rows)
    streams = list(reversal.returning)
    for path, going in reversal.going.items():
        if is_replaced_whole(len(going), len(state.live(path)), copy_on_write):
            change.removed.add(path)
            if going != state.live(path):
                streams.append(_staying(state, path, going))
        else:
            change.deleted_rows[path] = going

    def write(stream: Returning) -> list[NewFile]:
        outputs = sink.write(stream.rows(), state.schema, stream.file)
        require_read_back(sink, state, outputs, stream.digests)
        restored = dict.fromkeys(stream.restored, stream.positions)
        require_carried(state, stream.file, stream.positions, outputs, restored, converted_only=False)
        return outputs

    for stream, outputs in zip(streams, sink.each(write, streams), strict=True):
        change.added += [output.entry(beside=stream.file) for output in outputs]
    revived = sink.each(lambda old: _revive(sink, state, old.file), reversal.revived)
    for old, output in zip(reversal.revived, revived, strict=True):
        change.added.append(output.entry(beside=old.file))
        change.tags[output.path] = output.tag
        change.removed |= state.data_files.keys() & {old.file.file_path}
        if deleted := every(output.rows) - old.live:
            change.deleted_rows[output.path] = deleted
    return change


def _staying(state: TableState, path: str, going: BitMap) -> Returning:
    """The other rows of a file that is replaced whole."""
    file = state.data_files[path]
    positions = state.live(path) - going
    digests = file_digests(state, file, positions)
    return Returning(file, lambda: (rows.batch for rows in read_rows(state, file, positions)), digests, positions)


def _revive(sink: Sink, state: TableState, file: DataFile) -> NewFile:
    """Copy an old file to a new name, and check the stored bytes."""
    with state.store.local(file.file_path, file.file_size_in_bytes) as local, local.open("rb") as content:
        expected = hash_of(content)
        content.seek(0)
        path, size = sink.put(lambda out: shutil.copyfileobj(content, out), file)
    tag = state.store.tag(path)
    with state.store.local(path, size) as local, local.open("rb") as content:
        same = hash_of(content) == expected
    Verdict("digest", same, f"the bytes of {file.file_path}", "other bytes", NOTHING_COMMITTED).require()
    with opened(state, file) as stored:
        output = NewFile.describe(state, path, size, tag, stored.footer, file.nan_value_counts or {}, state.schema)
    keep_what_is_borne_out(output, file, state.schema.field_ids, state.schema)
    return output
