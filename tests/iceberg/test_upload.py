import io
from random import Random

from fill_assets.iceberg import store


def test_an_upload_that_waits_for_its_queue_is_whole_and_in_equal_parts_as_r2_demands(lake, minio, monkeypatch):
    monkeypatch.setattr(store, "_QUEUED_PIECES", 1)
    content, path = Random(0).randbytes(33 << 20), f"{lake.orders().table.location()}/large"
    lake.catalog.load().store.upload(io.BytesIO(content), path)

    where = dict(zip(("Bucket", "Key"), path.removeprefix("s3://").split("/", 1), strict=True))
    assert minio.s3.get_object(**where)["Body"].read() == content
    parts = int(minio.s3.head_object(**where)["ETag"].strip('"').partition("-")[2])
    sizes = [minio.s3.head_object(**where, PartNumber=number)["ContentLength"] for number in range(1, parts)]
    assert (len(sizes) > 1, len(set(sizes))) == (True, 1)
