"""Made format-2.zip. It runs only on commit 5710cde, in an empty folder: python make_format_2.py

Every path that the table and the work directory store is relative, so the archive can be unpacked anywhere.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from fill_assets.engine.prepare.preparing import prepare
from fill_assets.stated import Stated
from resources.reporter import Reporter

from tests.support import faults
from tests.support.world import World

schema = pa.schema({"order_id": pa.int64(), "country": pa.string(), "channel": pa.string(), "items": pa.int32()})
files = [
    [(n, "FR" if n % 10 == 2 else "DE", None if n % 3 else "old") for n in range(start, start + 10)]
    for start in (0, 10, 20)
]
world = World(Path()).orders(*files, schema=schema)
lines = [f"{n},new {n},{'1.5' if n == 4 else n}" for n in range(30)]
Path("values.csv").write_text("\n".join(["order_id,channel,items", *lines, "7,other,7"]) + "\n")


def prepare_with(*more):
    stated = Stated((("from", "values.csv"), ("key", "order_id"), ("overwrite", "channel"), *more))
    prepare(world.work, world.catalog, stated.source(world.work), stated.request(), Reporter())


prepare_with(("where", "country=FR"))
world.write(batch_bytes=None)
world.audit()
world.undo(0)
world.delete(25, key="order_id")
prepare_with()
world.write(build_only=True)
with suppress(Exception):
    world.write(max_batches=1)
world.audit()
with faults.crash_before_sending(), suppress(faults.Crash):
    world.write()
assert world.states()[:3] == ["verified", "pending", "built"]

for lock in Path("work").glob(".*.lock"):
    os.remove(lock)
shutil.make_archive("../format-2", "zip")
