"""Stores a prepare, and makes it the current one. The layout is the same in a folder and in a bucket.

Each prepare has its files in `fill/prepares/<prepare id>/`, and `fill/prepare.json` is a copy of the current receipt.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from fill_assets.state.journal import Journal
from fill_assets.state.receipt import ALL_OUTPUTS, RECEIPT, Prepared, Receipt, kept_folder, whole_current
from fill_assets.state.workdir import WorkDir
from fill_assets.storage.files import encode_record, sync, whole_file


def store(work: WorkDir, scratch: Path, receipt: Receipt) -> Prepared:
    """The receipt goes first, so that a crash leaves no values that belong to no fill."""
    folder = kept_folder(work) / receipt.prepare_id
    work.write(folder / RECEIPT, encode_record(receipt, indented=True))
    for name in ALL_OUTPUTS:
        if (scratch / name).exists():
            sync(scratch / name)
            work.keep((scratch / name).replace(folder / name))
    sync(folder)
    work.write(Journal(work, receipt.prepare_id).path, b"")
    return Prepared(receipt, folder, work)


def make_current(prepared: Prepared) -> None:
    """The files of the prepare whose place it takes are kept only if a batch was built of them."""
    work, earlier = prepared.work, whole_current(prepared.work)
    if earlier and earlier.folder == work.fill:
        earlier = _moved_to_its_folder(earlier)
    for name in ALL_OUTPUTS:
        (work.fill / name).unlink(missing_ok=True)
    work.write(work.fill / RECEIPT, (prepared.folder / RECEIPT).read_bytes())
    for name in ALL_OUTPUTS:
        with suppress(OSError):  # The links are for people's scripts, and some file systems have none.
            (work.fill / name).hardlink_to(prepared.folder / name)
    if earlier and not any(line.state == "built" for line in Journal(work, earlier.receipt.prepare_id).lines()):
        work.remove(*(earlier.folder / name for name in ALL_OUTPUTS))


def _moved_to_its_folder(prepared: Prepared) -> Prepared:
    """For a prepare that lies in `fill/` itself. Its receipt goes last, since that says where its files are."""
    work, folder = prepared.work, kept_folder(prepared.work) / prepared.receipt.prepare_id
    for name in (*ALL_OUTPUTS, RECEIPT):
        if (work.fill / name).exists():
            with whole_file(folder / name) as scratch:
                shutil.copyfile(work.fill / name, scratch)
    return Prepared(prepared.receipt, folder, work)
