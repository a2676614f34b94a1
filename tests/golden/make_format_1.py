"""Made format-1.zip. It runs only on commit dcd460f, in an empty folder: python make_format_1.py

Every path that the table and the work directory store is relative, so the archive can be unpacked anywhere.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from fill_assets.record.profile import BUILT_IN
from fill_assets.stage.staging import stage
from resources.reporter import Reporter

from tests.support import faults
from tests.support.world import World

world = World(Path()).standard(files=3)
stage(world.work, Path("staged"), BUILT_IN["all"], Reporter())
world.prepare("PILOT", reads=Path("staged/reads.parquet"))
world.write(batch_bytes=None)
world.delete("c2-05")
world.prepare(reads=Path("staged/reads.parquet"))
world.write(build_only=True)
with suppress(Exception):
    world.write(max_batches=1)
with faults.crash_before_sending(), suppress(faults.Crash):
    world.write()
assert world.states() == ["verified", "pending", "built"]
shutil.rmtree("archive")
os.remove("work/.fill.lock")
os.remove("work/.plan.lock")
shutil.make_archive("../format-1", "zip")
