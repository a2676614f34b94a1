"""What a write may be asked."""

from dataclasses import dataclass

from fill_assets.engine.options import BATCH_BYTES, WRITERS, Mode
from fill_assets.engine.reconcile import recovery
from fill_assets.state.build import KeptElsewhere


@dataclass(frozen=True)
class Options:
    batch_bytes: int | None = BATCH_BYTES
    """None makes the whole fill one batch."""
    clear_failure: bool = False
    build_only: bool = False
    strict: bool = False
    max_batches: int | None = None
    writers: int = WRITERS
    scheduler: str | None = None
    accept_drift: bool = False
    batch: int | None = None
    """With `prepare`, names the failure to clear."""
    prepare: str | None = None
    kept_elsewhere: KeptElsewhere | None = None
    mode: Mode | None = None
    """None leaves it to the table."""
    copy_in_store: bool = False
    fill: str | None = None
    """The fill that the current prepare must be of."""
    request: str | None = None
    """That of the prepare which this command has just made. Another may have taken its place since."""

    @property
    def clear(self) -> recovery.Clear | None:
        return recovery.Clear(self.batch, self.prepare) if self.clear_failure else None
