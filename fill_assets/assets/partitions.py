"""Partition keys. The work directory is the truth; Dagster's lists of keys are brought up to date from it."""

import dagster as dg

from fill_assets.assets.graph import BY_BATCH, BY_CHUNK, BY_PROFILE, BY_SCOPE, add_partitions
from fill_assets.comments.read.chunks import chunks_of
from fill_assets.comments.record.profile import BUILT_IN
from fill_assets.comments.record.scope import Scope, as_segment
from fill_assets.engine.journal.journal import Journal, all_batches
from fill_assets.engine.options import BATCH_BYTES
from fill_assets.engine.prepare import receipt
from fill_assets.engine.prepare.batches import batches_left, source_files
from resources.errors import UsageError
from resources.workdir import WorkDir


def batch_key(prepare_id: str, number: int) -> str:
    return f"{prepare_id}:{number}"


def parse_batch_key(key: str) -> tuple[str, int]:
    prepare_id, _, number = key.rpartition(":")
    if not (prepare_id and number.isdecimal()):
        raise UsageError(f"{key!r} names no batch. Use <prepare id>:<number>, as materializing `fill` lists them.")
    return prepare_id, int(number)


def batch_keys_left(work: WorkDir, budget: int | None = BATCH_BYTES) -> list[str]:
    if (prepared := receipt.current(work)) is None:
        return []
    journal = Journal(work, prepared.receipt.prepare_id)
    plans = batches_left(source_files(prepared), journal.batches(), budget)
    return [batch_key(journal.prepare_id, plan.number) for plan in plans]


def on_disk(work: WorkDir) -> dict[dg.DynamicPartitionsDefinition, list[str]]:
    profiles = sorted(as_segment(path.stem) for path in work.profiles.glob("*.toml"))
    scopes = [prepared.receipt.scope for prepared in receipt.all_prepared(work).values()]
    return {
        BY_CHUNK: [chunk.name for chunk in chunks_of(work)],
        BY_PROFILE: list(dict.fromkeys([*BUILT_IN, *profiles])),
        BY_SCOPE: list(dict.fromkeys([Scope().key, *scopes])),
        BY_BATCH: list(dict.fromkeys([*_journaled(work), *batch_keys_left(work)])),
    }


def set_batches(instance: dg.DagsterInstance, work: WorkDir, left: list[str]) -> None:
    """Drop the batches that a later prepare, or another budget, has done away with."""
    wanted = dict.fromkeys([*_journaled(work), *left])
    for key in instance.get_dynamic_partitions(str(BY_BATCH.name)):
        if key not in wanted:
            instance.delete_dynamic_partition(str(BY_BATCH.name), key)
    add_partitions(instance, BY_BATCH, wanted)


def _journaled(work: WorkDir) -> list[str]:
    return [batch_key(journal.prepare_id, batch.number) for journal, batch in all_batches(work)]
