"""The read we replace: 64 boto3 threads a process, and the standard json module.

Usage: baseline_read MANIFEST ENDPOINT OUT PROCESSES
"""

import hashlib
import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
from botocore import UNSIGNED
from botocore.config import Config

from fill_assets.comments.record.columns import MAPPED, REFERENCE_ATTRIBUTES

_THREADS, _CHUNK = 64, 20_000


def _entry(attributes: dict[str, Any]) -> dict[str, Any]:
    files = attributes.get("fileFormats")
    formats = files and [{"url": f["fileUrl"] or None, "format": f["format"], "size": f["size"]} for f in files]
    restrictions = {name: attributes[name] for name in ("restrictReasonType", "restrictReason") if attributes.get(name)}
    return {"title": attributes.get("title", ""), "formats": formats, **restrictions}


def _read_shard(keys: list[str], endpoint: str, out: str) -> None:
    config = Config(signature_version=UNSIGNED, max_pool_connections=_THREADS, parameter_validation=False)
    client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", config=config)

    def read(key: str) -> dict[str, Any]:
        answer = client.get_object(Bucket="archive", Key=key)
        document = json.loads(answer["Body"].read())
        attributes = document["data"]["attributes"]
        references = {name: attributes[name] for name in REFERENCE_ATTRIBUTES.values() if name in attributes}
        entries = [_entry(item["attributes"]) for item in document.get("included", ())]
        return {
            "key": key,
            "etag": answer["ETag"],
            "comment_id": document["data"]["id"],
            **{column: attributes.pop(name, None) for column, name in MAPPED.items()},
            "comment_reference_values_json": json.dumps(references),
            "attachments_json": json.dumps(entries) if entries else None,
            "comment_sha256": hashlib.sha256(attributes.pop("comment").encode()).hexdigest(),
            "attributes_json": json.dumps(
                {name: value for name, value in attributes.items() if value is not None},
                sort_keys=True,
                separators=(",", ":"),
            ),
        }

    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(keys), _CHUNK):
            rows = list(pool.map(read, keys[start : start + _CHUNK]))
            pq.write_table(pa.Table.from_pylist(rows), f"{out}-{start}.parquet", compression="zstd")


def main(manifest: str, endpoint: str, out: str, processes: str) -> None:
    keys, count = pq.read_table(manifest)["key"].to_pylist(), int(processes)
    with multiprocessing.get_context("spawn").Pool(count) as pool:
        pool.starmap(_read_shard, [(keys[shard::count], endpoint, f"{out}/{shard}") for shard in range(count)])
        pool.close()
        pool.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
