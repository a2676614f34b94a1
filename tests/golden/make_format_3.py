"""Made format-3.zip. It runs only on commit c5edcfe, in an empty folder: python make_format_3.py

The paths of the table are relative, so the archive can be unpacked anywhere. The
objects of the work directory in a bucket are in the folder `bucket`.
"""

import os
import shutil
import tempfile
from pathlib import Path

import pyarrow as pa

from fill_assets import backfill
from tests.any_table.test_never_twice import after_the_first_batch
from tests.support import faults
from tests.support.minio import ACCESS_KEY, SECRET_KEY, Minio
from tests.support.world import World

NAMES = ("id", "price", "cost", "double", "label", "note")
schema = pa.schema((name, pa.string() if name in ("label", "note") else pa.int64()) for name in NAMES)
world = World(Path()).orders(*([(n, n, n) for n in range(start, start + 4)] for start in (1, 5, 9)), schema=schema)
Path("tripled.py").write_text("def double(id):\n    return 3 * id\n")


def fill(workdir="work", **arguments):
    return backfill(world.table, workdir=workdir, key="id", batch_bytes=1, **arguments)


def half(**arguments):
    faults.crashed(lambda: after_the_first_batch(faults.crash), lambda: fill(**arguments))


world.prepare(call="double = tripled:double", key="id", name="function")
fill(values=pa.table({"id": [1, 2, 9], "label": ["a", "b", "c"]}), name="labels").audit()
with Minio(Path(tempfile.mkdtemp())) as minio:
    os.environ |= {
        "AWS_ENDPOINT_URL": minio.url,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "XDG_CACHE_HOME": tempfile.mkdtemp(),
    }
    bucket = minio.new_bucket()
    fill(f"{bucket}/work", set={"cost": "cost + 1000"}, overwrite="cost", name="surcharge")
    for url in minio.objects(bucket):
        name, key = url.removeprefix("s3://").split("/", 1)
        Path("bucket", key).parent.mkdir(parents=True, exist_ok=True)
        minio.s3.download_file(name, key, f"bucket/{key}")
half(set={"price": "price * 100"}, overwrite="price", name="cents")
world.table.refresh()
fill("previewed", set={"note": "'seen'"}, where={"id": 1}, name="notes", preview="review")

for path in [*Path().glob("*/.*.lock"), *Path().glob("__pycache__/*")]:
    os.remove(path)
shutil.make_archive("../format-3", "zip")
