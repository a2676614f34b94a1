"""What the audits of a prepare have found, kept so that `status` and the report can tell."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from fill_assets.advice import Advice, Command
from fill_assets.state.journal import Journal
from fill_assets.state.states import Line
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import decode_record, encode_record, read_record
from fill_assets.storage.formats import Damaged, Format


@dataclass(frozen=True)
class Audits:
    FORMAT: ClassVar[Format] = Format(1, Advice("Run {} again.", Command("audit")), sealed=True)

    passed: dict[int, bool] = field(default_factory=dict)
    """By the snapshot of a batch. An audit that could not be made is not kept."""


def audited(work: WorkDir, prepare_id: str) -> dict[int, bool]:
    with suppress(FileNotFoundError, Damaged):
        return read_record(_path(work, prepare_id), Audits).passed
    return {}


def is_condemned(journal: Journal, commit: Line) -> bool:
    """An audit found the commit wrong. That outranks the writer's own checks, which the same fault may have fooled."""
    return audited(journal.work, journal.prepare_id).get(commit.snapshot_after or 0) is False


def record(work: WorkDir, prepare_id: str, snapshot: int, passed: bool) -> None:
    def with_it(content: bytes) -> bytes:
        earlier = {}
        with suppress(Damaged):
            earlier = decode_record(content, Audits, path).passed
        return encode_record(Audits(earlier | {snapshot: passed}))

    path = _path(work, prepare_id)
    work.update(path, with_it)


def _path(work: WorkDir, prepare_id: str) -> Path:
    return work.fill / f"audit-{prepare_id}.json"
