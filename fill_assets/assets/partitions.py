"""Partition keys. The work directory is the truth; Dagster's lists of keys are brought up to date from it."""

from collections.abc import Iterable

from fill_assets.assets.graph import BATCHES, CHUNKS, PROFILES, SCOPES
from fill_assets.comments.read.chunks import chunks_of
from fill_assets.comments.record.profile import BUILT_IN
from fill_assets.engine.journal.journal import Journal, all_batches
from fill_assets.engine.journal.states import Batch
from fill_assets.engine.options import BATCH_BYTES
from fill_assets.engine.prepare import receipt
from fill_assets.engine.prepare.batches import batches_left, originals_of
from fill_assets.engine.spec import EVERYTHING, as_segment
from fill_assets.errors import UsageError
from fill_assets.lake.workdir import WorkDir

_UNDONE = " (undone)"


def batch_key(prepare_id: str, number: int) -> str:
    return f"{prepare_id}:{number}"


def shown_key(journal: Journal, batch: Batch) -> str:
    """Dagster cannot take a materialization back, so an undone batch is listed under a key that never had one."""
    return batch_key(journal.prepare_id, batch.number) + _UNDONE * (batch.state == "undone")


def parse_batch_key(key: str) -> tuple[str, int]:
    prepare_id, _, number = key.removesuffix(_UNDONE).rpartition(":")
    if not (prepare_id and number.isdecimal()):
        raise UsageError(f"{key!r} names no batch. Use <prepare id>:<number>, as materializing `fill` lists them.")
    return prepare_id, int(number)


def batch_keys(work: WorkDir, budget: int | None = BATCH_BYTES) -> list[str]:
    """Those of every journaled batch, and of the current prepare's batches to come."""
    keys = [shown_key(journal, batch) for journal, batch in all_batches(work)]
    if prepared := receipt.whole_current(work):
        journal = Journal(work, prepared.receipt.prepare_id)
        keys += (
            batch_key(journal.prepare_id, p.number)
            for p in batches_left(originals_of(prepared), journal.batches(), budget)
        )
    return _once(keys)


def on_disk(work: WorkDir) -> dict[str, list[str]]:
    profiles = sorted(as_segment(path.stem) for path in work.profiles.glob("*.toml"))
    return {
        CHUNKS: [chunk.name for chunk in chunks_of(work)],
        PROFILES: _once([*BUILT_IN, *profiles]),
        SCOPES: _once([EVERYTHING, *(prepared.receipt.scope for prepared in receipt.all_prepared(work).values())]),
        BATCHES: batch_keys(work),
    }


def _once(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(keys))
