"""All that the service asks of the comments job. It is reached only through `fill_assets.plugin`."""

from collections.abc import Sequence
from pathlib import Path

from fill_assets import duck
from fill_assets.comments import review
from fill_assets.comments.read import reader
from fill_assets.comments.read.chunks import DamagedPart, chunks_of, shape_to_plan
from fill_assets.comments.read.plan import plan
from fill_assets.comments.record.columns import AGENCY, ID
from fill_assets.comments.record.profile import load_profile
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.source import ArchiveSource, require_comments
from fill_assets.comments.stage.staging import READS, is_up_to_date, stage
from fill_assets.engine.context import Context
from fill_assets.engine.report.coverage import Grouping
from fill_assets.engine.sections import Section
from fill_assets.errors import importing_the_site
from fill_assets.iceberg.table_state import TableState
from fill_assets.request import MAX_RSS_MB, MIN_FREE_GB, FromArchive, ReadAndPrepareOptions, Request
from fill_assets.scope import as_segment
from fill_assets.settings import Settings
from fill_assets.state.workdir import WorkDir


class CommentsPlugin:
    source = ArchiveSource
    require_its_table = staticmethod(require_comments)
    unreadable_for = staticmethod(review.unreadable_for)

    def is_its_table(self, state: TableState) -> bool:
        return ID in state.arrow_schema.names

    def report_parts(self, work: WorkDir) -> tuple[Sequence[Grouping], Sequence[Section]]:
        groupings = Grouping("By agency", AGENCY), Grouping("By posted year", "posted_date", 4)
        return groupings, [review.unreadable_objects(work)]

    def with_staged_read(self, work: WorkDir, request: Request) -> Request:
        """A request that names no read takes its profile's staged one, if that is up to date, or else the parts."""
        assert isinstance(request.source, FromArchive)
        profile = load_profile(request.source.profile, work.profiles)
        path = work.staged(as_segment(profile.name)) / READS
        return request if request.source.reads or not is_up_to_date(work, path, profile) else _reading(request, path)

    def gather(
        self,
        context: Context,
        settings: Settings,
        request: Request,
        options: ReadAndPrepareOptions,
        second_engine: duck.Opener,
    ) -> Request:
        """Plan, read and stage, unless the request names a read. Return the request with its staged read."""
        assert isinstance(request.source, FromArchive)
        require_comments(context.catalog.load())  # The archive takes hours to read, and fits only one table.
        if request.source.reads:
            return request
        with importing_the_site():
            from resources.archive import Archive
        work, archive = context.work, Archive.from_settings(settings)
        reporter, shape = context.reporter, options.shape or shape_to_plan(work)
        profile = load_profile(request.source.profile, work.profiles)
        out = work.staged(as_segment(profile.name))

        def read_and_stage() -> None:
            limits = reader.Limits(MAX_RSS_MB, MIN_FREE_GB)
            list(reader.read(work, archive, chunks := chunks_of(work, shape), limits, reporter))
            reader.keys_accounted(chunks).require()
            stage(work, out, profile, reporter, second_engine)

        planned = plan(work, archive, options.manifest, str(shape), PlanScope.of(request.docket, request.agency))
        planned.tell(reporter)
        planned.planned_once.require()
        try:
            read_and_stage()
        except DamagedPart as error:
            reporter.say(error.advice)
            read_and_stage()
        return _reading(request, out / READS)


def _reading(request: Request, path: Path) -> Request:
    assert request.source is not None
    return request.model_copy(update={"source": request.source.model_copy(update={"reads": str(path)})})
