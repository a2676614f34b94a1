"""Plan, read and stage, each with what it tells the operator."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fill_assets import duck
from fill_assets.comments.read import plan as planner
from fill_assets.comments.read import reader
from fill_assets.comments.read.chunks import Chunk, chunks_of
from fill_assets.comments.record.profile import Profile
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.stage import staging
from fill_assets.engine.verdict import Verdict
from fill_assets.reporter import Reporter, counted
from fill_assets.state.workdir import WorkDir

if TYPE_CHECKING:
    from resources.archive import Archive


@dataclass(frozen=True)
class Steps:
    work: WorkDir
    reporter: Reporter
    second_engine: duck.Opener = duck.plain

    def plan(
        self, archive: "Archive", manifest: str | None, shape: str, scope: PlanScope, choose: bool
    ) -> planner.Planned:
        path = Path(manifest).expanduser() if manifest else None
        made = planner.plan(self.work, archive, path, shape, scope, choose=choose)
        chunks = len(chunks_of(self.work, shape))
        keys = counted(made.new_keys, "new key")
        self.reporter.say(f"Planned {keys}; shape {shape} has {counted(chunks, 'chunk')}.")
        if made.markers:
            self.reporter.say(
                f"{made.markers:,} _UNAVAILABLE markers stand for comments that the archive does not have."
            )
        return made

    def read(self, archive: "Archive", chunks: list[Chunk], limits: reader.Limits) -> Iterator[tuple[Chunk, int]]:
        """Yield each chunk that had no part, once it has, with the number of objects fetched for it."""
        fetched = 0
        for chunk, made in reader.read_missing(self.work, archive, chunks, limits, self.reporter):
            fetched += made.fetched
            yield chunk, made.fetched
        shapes = {chunk.shape for chunk in chunks}
        planned = [chunk for chunk in chunks_of(self.work) if chunk.shape in shapes]
        done = sum(chunk.part.exists() for chunk in planned)
        told = f"Fetched {counted(fetched, 'object')}; {done:,} of {len(planned):,} chunks are read."
        if unreadable := sum(len(chunk.unreadable()) for chunk in planned):
            told += f" {unreadable:,} objects are unreadable: see {self.work.unreadable}."
        self.reporter.say(told)

    def stage(self, out: Path, profile: Profile) -> tuple[staging.Staging, list[Verdict]]:
        staged, verdicts = staging.stage(self.work, out, profile, self.reporter, self.second_engine)
        copies = counted(staged.rows, "copy")
        self.reporter.say(f"Staged {copies} in {out / staging.READS}, sha256 {staged.sha256}.")
        return staged, verdicts
