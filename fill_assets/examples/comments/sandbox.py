"""Builds a sandbox: a manifest, a SQLite catalog and a local table, with no server and no account."""

import pyarrow.parquet as pq

from fill_assets.comments.read.plan import is_comment_key, list_archive
from fill_assets.comments.record.scope import PlanScope
from fill_assets.errors import Refused
from fill_assets.examples.comments.aged_table import build_table
from fill_assets.examples.comments.synthetic import write_archive
from fill_assets.iceberg.catalog import Catalog
from fill_assets.state.workdir import Sandbox, WorkDir
from fill_assets.storage.files import write_record
from resources.archive import Archive

MOST_COMMENTS = 200_000
"""A sandbox is built in memory."""


def build_sandbox(work: WorkDir, archive: Archive | None, comments: int) -> Catalog:
    """From the objects of `archive`, or else from a synthetic archive of that many comments."""
    with work.new_sandbox() as root:
        if archive is None:
            _require_small(comments)
            write_archive(root / "archive", comments)
        source = archive or Archive(str(root / "archive"))
        listing = list_archive(source, PlanScope(), root / "listing.parquet", _require_small if archive else int)
        manifest = pq.read_table(listing, partitioning=None).sort_by("key")
        catalog = Catalog(Sandbox.table, sandbox_root=str(root))
        build_table(catalog, source, list(filter(is_comment_key, manifest["key"].to_pylist())))
        pq.write_table(manifest, work.manifest)
        listing.unlink()
        write_record(work.sandbox_record, Sandbox(str(root), source.location))
    return catalog


def _require_small(count: int) -> None:
    if count > MOST_COMMENTS:
        raise Refused(f"A sandbox takes at most {MOST_COMMENTS:,} objects. Give a smaller archive or fewer comments.")
