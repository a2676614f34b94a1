"""One prepare's journal on disk: append-only, durable, and tolerant of a torn last line."""

import functools
import json
import os
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from fill_assets.errors import Refused
from fill_assets.state.states import Batch, IllegalLine, Ledger, Line, State, advance
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import decode_record, encode_record, now, sync

PREFIX, SUFFIX = "write-journal-", ".jsonl"
_CACHE_LOCK = threading.Lock()


def whole_lines(content: bytes) -> list[bytes]:
    """The lines of a journal, less a last one that a crash cut short."""
    lines = [line for line in content.removeprefix(b"\xef\xbb\xbf").splitlines() if line.strip()]
    if lines and not content.endswith(b"\n"):
        try:
            json.loads(lines[-1])
        except ValueError:
            lines.pop()
    return lines


@dataclass
class _CachedLedger:
    """A journal as this process last saw it. It is read again only if the file's stamp has changed."""

    stamp: tuple[int, ...] = ()
    ledger: Ledger = field(default_factory=Ledger)


@functools.lru_cache(256)
def _cached(_path: Path) -> _CachedLedger:
    return _CachedLedger()


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        found = path.stat()
    except FileNotFoundError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def following(line: Line, state: State, **changes: Any) -> Line:
    """The next line about the same commit."""
    return msgspec.structs.replace(line, state=state, at=now(), **{"attempt": None, "reason": None, **changes})


@dataclass(frozen=True)
class Journal:
    work: WorkDir
    prepare_id: str

    @property
    def path(self) -> Path:
        return self.work.fill / f"{PREFIX}{self.prepare_id}{SUFFIX}"

    def build_folder(self, token: str) -> Path:
        return self.work.preimages / self.prepare_id / token

    def lines(self) -> list[Line]:
        content = path.read_bytes() if (path := self.path).exists() else b""
        numbered = enumerate(whole_lines(content), 1)
        return [decode_record(line, Line, f"Line {number} of {path}") for number, line in numbered]

    def ledger(self) -> Ledger:
        with _CACHE_LOCK:
            read, stamp = _cached(self.path), _stamp(self.path)
            if stamp != read.stamp:
                try:
                    read.stamp, read.ledger = stamp, Ledger(self.lines())
                except IllegalLine as error:
                    remedy = "Restore it from the bucket or the artifact."
                    raise Refused(f"{self.path} is damaged: {error}. {remedy}") from None
            return read.ledger

    def batches(self) -> dict[int, Batch]:
        return self.ledger().batches.copy()

    def batch(self, number: int) -> Batch:
        return self.ledger().batches[number]

    def sent_at(self, commit: Line) -> str:
        """When a commit was sent. After a crash, the line that records it is written much later."""
        return self.ledger().sent_at.get(commit.snapshot_after, commit.at)

    def append(self, line: Line) -> Batch:
        """The line is stored when this returns, and so is the build that it names."""
        ledger = self.ledger()
        batch = advance(ledger.batches.get(line.batch), line)
        if self.work.cache:
            self._append_in_bucket(line)
        else:
            self._append_on_disk(line)
        with _CACHE_LOCK:
            if (read := _cached(self.path)).ledger is ledger:
                ledger.add(line)
                read.stamp = _stamp(self.path)
        return batch

    def _append_in_bucket(self, line: Line) -> None:
        if line.build and line.build not in self.ledger().builds:
            self.work.take_turn()  # A machine that was overtaken must not bring back a forgotten fill's values.
            for path in self.build_folder(line.build).glob("*"):
                self.work.keep(path)
        lines = whole_lines(self.path.read_bytes()) if self.path.exists() else []
        self.work.write(self.path, b"\n".join([*lines, encode_record(line), b""]))

    def _append_on_disk(self, line: Line) -> None:
        """If a crash left the last line without its newline, finish that line if it is whole, or else drop it."""
        with self.path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read() not in (b"", b"\n"):
                file.seek(0)
                content = file.read()
                tail = content[content.rfind(b"\n") + 1 :]
                if whole_lines(tail):
                    file.write(b"\n")
                else:
                    file.truncate(len(content) - len(tail))
            file.write(encode_record(line) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        sync(self.path.parent)


def journals(work: WorkDir) -> list[Journal]:
    paths = sorted(work.fill.glob(f"{PREFIX}*{SUFFIX}"))
    return [Journal(work, path.name.removeprefix(PREFIX).removesuffix(SUFFIX)) for path in paths]


def all_batches(work: WorkDir, table_uuid: str | None = None) -> list[tuple[Journal, Batch]]:
    """The batches of every journal, or of one table's journals."""
    found = [(journal, batch) for journal in journals(work) for batch in journal.batches().values()]
    return [(journal, batch) for journal, batch in found if table_uuid in (None, batch.last.table_uuid)]
