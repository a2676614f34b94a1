"""One prepare's journal on disk: append-only, durable, and tolerant of a torn last line."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fill_assets.engine.journal.states import Batch, IllegalLine, Line, State, advance, fold
from fill_assets.errors import Refused
from fill_assets.lake.files import decode_record, encode_record, now, sync
from fill_assets.lake.workdir import WorkDir

PREFIX, SUFFIX = "write-journal-", ".jsonl"


def whole_lines(content: bytes) -> list[bytes]:
    """The lines of a journal, less a last one that a crash cut short."""
    lines = [line for line in content.removeprefix(b"\xef\xbb\xbf").splitlines() if line.strip()]
    if lines and not content.endswith(b"\n"):
        try:
            json.loads(lines[-1])
        except ValueError:
            lines.pop()
    return lines


@functools.lru_cache(1 << 14)
def _decoded(line: bytes, number: int, path: Path) -> Line:
    """A journal is read again before each append, and its lines never change."""
    return decode_record(line, Line, f"Line {number} of {path}")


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
        content = self.path.read_bytes() if self.path.exists() else b""
        numbered = enumerate(whole_lines(content), 1)
        return [_decoded(line, number, self.path) for number, line in numbered]

    def batches(self) -> dict[int, Batch]:
        try:
            return fold(self.lines())
        except IllegalLine as error:
            raise Refused(f"{self.path} is damaged: {error}. Restore it from the bucket or the artifact.") from None

    def append(self, line: Line) -> Batch:
        """The line is stored when this returns, and so is the build that it names."""
        batch = advance(self.batches().get(line.batch), line)
        if self.work.cache:
            self._append_in_bucket(line)
        else:
            self._append_on_disk(line)
        return batch

    def _append_in_bucket(self, line: Line) -> None:
        if line.build and all(earlier.build != line.build for earlier in self.lines()):
            self.work.take_turn()  # A machine that was overtaken must not bring back a forgotten fill's values.
            for path in self.build_folder(line.build).glob("*"):
                self.work.keep(path)
        lines = whole_lines(self.path.read_bytes()) if self.path.exists() else []
        self.work.write(self.path, b"\n".join([*lines, encode_record(line), b""]))

    def _append_on_disk(self, line: Line) -> None:
        with self.path.open("a+b") as file:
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
