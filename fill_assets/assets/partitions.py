"""Partition keys. The work directory is the truth; Dagster's lists of keys are brought up to date from it."""

import re
from collections.abc import Iterable
from pathlib import PurePath

from fill_assets.assets.graph import BATCHES, CHUNKS, PROFILES, SCOPES
from fill_assets.assets.step import Step
from fill_assets.comments.read.chunks import chunks_of
from fill_assets.comments.record.profile import BUILT_IN
from fill_assets.engine.prepare.batches import batches_left, originals_of
from fill_assets.errors import UsageError
from fill_assets.reporter import printable
from fill_assets.request import BATCH_BYTES
from fill_assets.scope import EVERYTHING, as_segment
from fill_assets.state import receipt
from fill_assets.state.journal import Journal, all_batches
from fill_assets.state.states import Batch
from fill_assets.state.workdir import WorkDir

_UNDONE, _APART = " (undone)", " · "
_UNFIT = re.compile(r"""(?:[\s,"\[\]|]|\.{3,})+""")
"""What Dagster, or its box for choosing partitions, would take for syntax."""
_LONGEST_PART = 60


class BatchKeys:
    """A key tells of the batch's fill, and ends in `<prepare id>:<number>`.

    That ending alone was the first release's key. A batch that is `listed` under it keeps it, and so its history.
    """

    def __init__(self, work: WorkDir, listed: Iterable[str] = ()) -> None:
        self._work, self._prepares = work, receipt.all_prepared(work)
        self._short = {key.removesuffix(_UNDONE) for key in listed if _APART not in key}

    def of(self, prepare_id: str, number: int) -> str:
        short = f"{prepare_id}:{number}"
        if short in self._short or prepare_id not in self._prepares:
            return short
        made = self._prepares[prepare_id].receipt
        source = PurePath(made.reads).name if made.reads.startswith("/") else made.reads
        told = (made.fill_name, made.prepared_at[:10], " ".join(made.columns), source, made.extent)
        return _APART.join([*(_UNFIT.sub(" ", printable(part[:_LONGEST_PART])).strip() for part in told), short])

    def shown(self, journal: Journal, batch: Batch) -> str:
        """Dagster cannot take a materialization back, so an undone batch is listed under a key that never had one."""
        key = self.of(journal.prepare_id, batch.number)
        return key + _UNDONE if batch.state == "undone" else key

    def all(self, budget: int | None = BATCH_BYTES) -> list[str]:
        """Those of every journaled batch, and of the current prepare's batches to come."""
        keys = [self.shown(journal, batch) for journal, batch in all_batches(self._work)]
        if prepared := receipt.whole_current(self._work):
            journal = Journal(self._work, prepared.receipt.prepare_id)
            left = batches_left(originals_of(prepared), journal.batches(), budget)
            keys += (self.of(journal.prepare_id, plan.number) for plan in left)
        return _once(keys)


def batch_keys(step: Step) -> BatchKeys:
    return BatchKeys(step.work, [*step.instance.get_dynamic_partitions(step.graph.named(BATCHES)), *step.partitions])


def parse_batch_key(key: str) -> tuple[str, int]:
    prepare_id, _, number = key.removesuffix(_UNDONE).rpartition(_APART)[2].rpartition(":")
    if not (prepare_id and number.isdecimal()):
        raise UsageError(f"{key!r} names no batch. Use <prepare id>:<number>, as materializing `fill` lists them.")
    return prepare_id, int(number)


def on_disk(step: Step, budget: int | None = BATCH_BYTES) -> dict[str, list[str]]:
    work = step.work
    profiles = sorted(as_segment(path.stem) for path in work.profiles.glob("*.toml"))
    return {
        CHUNKS: [chunk.name for chunk in chunks_of(work)],
        PROFILES: _once([*BUILT_IN, *profiles]),
        SCOPES: _once([EVERYTHING, *(prepared.receipt.scope for prepared in receipt.all_prepared(work).values())]),
        BATCHES: batch_keys(step).all(budget),
    }


def _once(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(keys))
