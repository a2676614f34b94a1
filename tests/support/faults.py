"""Crashes at the boundaries between steps, and writers that are wrong on purpose."""

import itertools
import multiprocessing
import os
import signal
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fill_assets.engine.build import apply, batch_builder, chunk_copier, lineage_check, verify
from fill_assets.engine.build.sink import Sink
from fill_assets.engine.commit import proposal
from fill_assets.engine.reconcile import recovery
from fill_assets.iceberg import snapshot_validation
from fill_assets.iceberg.catalog import Catalog
from fill_assets.iceberg.store import Store
from fill_assets.parquet.compact import NotUnderstood
from fill_assets.request import UndoOptions, WriteOptions
from fill_assets.service import Service
from fill_assets.settings import Settings
from fill_assets.state.journal import Journal

STEPS = [
    (Store, "upload"),
    (Sink, "put"),
    (verify, "require_rows"),
    (batch_builder, "write_record"),
    (proposal, "write_snapshot"),
    (Journal, "append"),
    (Catalog, "commit"),
]


class Crash(BaseException):
    pass


@contextmanager
def at_boundary(number, strike):
    """Call `strike` at that boundary, counting one before and one after every step."""
    boundaries = itertools.count()

    def guarded(step):
        @wraps(step)
        def run(*args, **kwargs):
            if next(boundaries) == number:
                strike()
            result = step(*args, **kwargs)
            if next(boundaries) == number:
                strike()
            return result

        return run

    with ExitStack() as stack:
        for owner, name in STEPS:
            stack.enter_context(patch.object(owner, name, guarded(getattr(owner, name))))
        yield


def crash(*args, **kwargs):
    raise Crash


def crash_before_sending():
    return patch.object(Catalog, "commit", crash)


def crash_after_landing():
    return patch.object(recovery, "record_landed", crash)


def crashed(when, step):
    with when(), pytest.raises(Crash):
        step()


def flip(path, at=None):
    """Change one bit of a file, by default in its first page."""
    content = bytearray(Path(path).read_bytes())
    content[30 if at is None else at] ^= 1
    Path(path).write_bytes(content)


def flip_a_value(path, column):
    """Change a bit near the end of a column's first page, which is past its header."""
    group = pq.read_metadata(path).row_group(0)
    [chunk] = [c for c in map(group.column, range(group.num_columns)) if c.path_in_schema == column]
    flip(path, chunk.data_page_offset + (0 if chunk.has_dictionary_page else chunk.total_compressed_size) - 3)


def start(world, command, boundary=None, signal_number=signal.SIGKILL, **options):
    """Run `write` or `undo` in a process of its own, which signals itself at a boundary."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fill_assets.service", "pyiceberg.catalog.sql"])
    arguments = (dict(os.environ), world.work, world.catalog, command, boundary, signal_number, options)
    process = context.Process(target=_child, args=arguments)
    process.start()
    return process


def _child(environment, work, catalog, command, boundary, signal_number, options):
    os.environ.clear()
    os.environ.update(environment)
    with at_boundary(boundary, lambda: os.kill(os.getpid(), signal_number)):
        service = Service(Settings(work.location), catalog=catalog)
        if command == "undo":
            service.undo(UndoOptions(batch=options["batch"], expected_snapshot=options["expected"]))
        else:
            service.write(WriteOptions(batch_bytes=1))


def _with_cell(batch, column, value):
    values = [value, *batch[column].to_pylist()[1:]]
    index = batch.schema.get_field_index(column)
    return batch.set_column(index, batch.schema.field(index), pa.array(values, batch[column].type))


SABOTAGES = {
    "drops-a-row": lambda batch: batch[1:],
    "doubles-a-row": lambda batch: pa.concat_batches([batch, batch[:1]]),
    "swaps-a-row-for-a-double": lambda batch: pa.concat_batches([batch[1:2], batch[1:]]),
    "alters-an-untouched-column": lambda batch: _with_cell(batch, "comment", "altered"),
    "overwrites-a-held-value": lambda batch: _with_cell(batch, "title", "Read title"),
    "turns-null-into-empty": lambda batch: _with_cell(batch, "category", ""),
}


def sabotaged(name):
    """The row writer, which alone sees every column, made to go wrong."""
    stack, honest = row_writer(), apply.apply
    stack.enter_context(patch.object(apply, "apply", lambda *args: SABOTAGES[name](honest(*args))))
    return stack


def row_writer():
    stack = ExitStack()
    stack.enter_context(patch.object(chunk_copier, "copy_file", side_effect=NotUnderstood("a test says so")))
    return stack


def with_wrong_manifests(write_snapshot):
    """The manifests are written by this function instead, and are not read back."""
    stack = ExitStack()
    stack.enter_context(patch.object(proposal, "write_snapshot", write_snapshot))
    stack.enter_context(patch.object(snapshot_validation, "faults", return_value=[]))
    return stack


def unverified():
    """Switch off every check before the commit."""
    stack = ExitStack()
    stack.enter_context(patch.object(verify, "require_rows"))
    stack.enter_context(patch.object(chunk_copier, "Verdict"))
    stack.enter_context(patch.object(lineage_check, "Verdict"))
    stack.enter_context(patch.object(proposal, "Verdict"))
    return stack
