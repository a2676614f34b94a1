"""Files go through the FileIO that pyiceberg chooses."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import xxhash
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io import FileIO, load_file_io
from pyiceberg.io.fsspec import FsspecFileIO
from pyiceberg.io.pyarrow import PyArrowFileIO

from fill_assets.errors import Refused, StorageError
from fill_assets.iceberg import multipart
from fill_assets.iceberg.store import Store
from fill_assets.secrecy import learn, redact
from tests.support.blobs import AzureBlobs, GoogleObject, azure_error
from tests.support.http_server import Server
from tests.support.minio import ACCESS_KEY, REPOSITORY, SECRET_KEY, FaultyProxy

FSSPEC = {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
KMS = {"s3.server-side-encryption": "aws:kms", "s3.sse-kms-key-id": "our-key"}
JAVAS_KMS = {"s3.sse.type": "kms", "s3.sse.key": "our-key"}


def store_of(io):
    return Store(io, lambda: io)


def fill_sweep_and_undo(world):
    """The first prepare's build is abandoned, which leaves an orphan."""
    world.ready().write(build_only=True)
    orphans = world.journal.batches()[0].last.new_files
    world.prepare(set="channel = 'shop'", key="order_id")
    world.write()
    assert (world.column("channel"), {verdict.passed for verdict in world.audit()}) == (["shop"] * 2, {True})
    assert (world.sweep(days=1), list(world.sweep(delete=True)), world.sweep()) == ({}, orphans, {})
    world.undo(0)
    assert world.column("channel") == [None] * 2


@pytest.fixture
def azure():
    with AzureBlobs() as server:
        yield server


@pytest.mark.system
def test_a_table_on_azure(configured, sqlite, azure):
    fill_sweep_and_undo(configured(sqlite | azure.properties | {"warehouse": azure.warehouse}))


def test_azures_errors_are_storage_errors_and_a_changed_blob_has_another_tag(azure, monkeypatch):
    monkeypatch.setenv("FILL_RETRIES", "0")
    store, path = store_of(load_file_io(azure.properties, azure.warehouse)), f"{azure.warehouse}/file"
    azure.blobs["warehouse/file"] = b"first"
    listed, first = store.listing(azure.warehouse), store.tag(path)
    azure.blobs["warehouse/file"] = b"other"
    assert (list(listed), first.startswith("etag:"), store.tag(path) == first) == ([path], True, False)
    azure.fault = lambda request: request.method == "PUT" and azure_error(403, "AuthorizationPermissionMismatch")
    with pytest.raises(StorageError, match="lacks storage rights"), store.creating(path) as file:
        file.write(b"third")


def test_azures_secrets_reach_no_message():
    learn({"adls.connection-string": "SharedAccessSignature=a-whole-signature"})
    text = "SharedAccessSignature=a-whole-signature AccountKey=the-key==;x GET /file?sv=1&sig=the%2Bsignature&se=2"
    assert redact(text) == "<adls.connection-string> AccountKey=<secret>;x GET /file?sv=1&sig=<secret>&se=2"


class Signer(Server):
    """A catalog's remote signer, which alone has the keys."""

    def answer(self, request):
        asked = json.loads(request.body)
        headers = {name: values[0] for name, values in asked["headers"].items()}
        signed = AWSRequest(asked["method"], asked["uri"])
        for name, value in headers.items():
            if name.lower().startswith("x-amz-"):
                signed.headers[name] = value
        signer = S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", asked["region"])
        signer.payload = lambda request: "UNSIGNED-PAYLOAD"
        signer.add_auth(signed)
        added = {name: [value] for name, value in signed.headers.items() if name not in headers}
        return 200, {"uri": asked["uri"], "headers": added}


@pytest.fixture
def on_s3(configured, sqlite, minio):
    """The test's own client goes through pyarrow with the keys, and the product's as these properties say."""

    def make(properties):
        catalog = sqlite | {"warehouse": minio.new_bucket()}
        owner = SqlCatalog("theirs", **catalog, **minio.properties)
        owner.create_namespace("default")
        return configured(catalog | {"s3.endpoint": minio.url, "s3.region": "us-east-1"} | properties, owner)

    return make


@pytest.mark.system
def test_a_remote_signer_is_asked(on_s3):
    wrong_keys = {"s3.access-key-id": "not-the-key", "s3.secret-access-key": "not-the-secret"}
    with Signer() as signer:
        fill_sweep_and_undo(on_s3(FSSPEC | wrong_keys | {"s3.signer": "S3V4RestSigner", "s3.signer.uri": signer.url}))


def test_a_profile_gives_the_keys_and_each_upload_asks_for_encryption(on_s3, minio):
    Path("keys").write_text(
        "[default]\naws_access_key_id = not-the-key\naws_secret_access_key = not-the-secret\n"
        f"[lake]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    )

    def keep(request):
        """MinIO has no key service here, so the test's own client stores the upload."""
        if request.method == "PUT":
            bucket, _, key = request.path[1:].partition("/")
            return 200, b"", {"ETag": minio.s3.put_object(Bucket=bucket, Key=key, Body=request.body)["ETag"]}
        return None

    with FaultyProxy(minio, keep) as proxy:
        world = on_s3(FSSPEC | KMS | JAVAS_KMS | {"s3.profile-name": "lake", "s3.endpoint": proxy.url})
        world.ready().write()
    keys = [r.headers["x-amz-server-side-encryption-aws-kms-key-id"] for r in proxy.requests if r.method == "PUT"]
    assert (world.column("channel"), set(keys)) == (["web"] * 2, {"our-key"})


def test_encryption_that_pyarrow_would_drop_is_refused(configured, sqlite):
    with pytest.raises(Refused, match=r"server-side-encryption.*FsspecFileIO"):
        configured(sqlite | KMS).ready()


@pytest.mark.parametrize(
    ("properties", "words"),
    [
        (JAVAS_KMS, r"s3\.server-side-encryption to aws:kms"),
        (FSSPEC | JAVAS_KMS, r"s3\.sse-kms-key-id to the value of s3\.sse\.key"),
        (FSSPEC | KMS | JAVAS_KMS | {"s3.sse.key": "another-key"}, r"with s3\.sse\.key, which its FileIO"),
        ({"s3.sse.type": "S3"}, "to AES256"),
        ({"s3.sse-kms-key-id": "our-key"}, "FsspecFileIO"),
        (FSSPEC | {"s3.sse.type": "custom", "s3.sse.key": "our-key", "s3.sse.md5": "x"}, "cannot apply"),
        ({"fs.s3a.encryption.algorithm": "SSE-KMS"}, "cannot apply"),
        ({"gcs.encryption-key": "our-key"}, "cannot apply"),
    ],
)
def test_encryption_in_another_spelling_is_refused_before_anything_is_written(configured, sqlite, properties, words):
    world = configured(sqlite | properties).orders([(1,)])
    before = set(world.root.glob("warehouse/**/*"))
    with pytest.raises(Refused, match=words) as refusal:
        world.prepare(set="channel = 'web'")
    assert ("our-key" in str(refusal.value), set(world.root.glob("warehouse/**/*"))) == (False, before)


def test_neither_an_upload_nor_a_copy_in_the_store_goes_without_the_encryption(minio):
    bucket = minio.new_bucket()
    store = store_of(PyArrowFileIO(minio.properties | JAVAS_KMS))
    with pytest.raises(Refused, match="would ignore"), store.creating(f"{bucket}/file") as file:
        file.write(b"secret")
    assert store.listing(bucket) == {}
    assert multipart.why_not(store, f"{bucket}/file") == "the catalog sets s3.sse.type"


def test_encryption_that_is_turned_off_is_no_obstacle(configured, sqlite):
    world = configured(sqlite | {"s3.sse.type": "none"}).ready()
    world.write()
    assert world.column("channel") == ["web"] * 2


def test_a_missing_driver_names_its_extra(minio):
    with patch.dict(sys.modules, s3fs=None), pytest.raises(StorageError, match=r"fill-comment-fields\[s3fs\]"):
        store_of(FsspecFileIO(minio.properties)).size("s3://bucket/file")


class OwnFileIO(FileIO):
    def new_input(self, location):
        return PyArrowFileIO(self.properties).new_input(location)

    def new_output(self, location):
        return PyArrowFileIO(self.properties).new_output(location)

    def delete(self, location):
        PyArrowFileIO(self.properties).delete(location)


def test_a_file_io_of_ones_own_fills_but_cannot_sweep(on_s3, minio):
    world = on_s3(minio.properties | {"py-io-impl": f"{__name__}.OwnFileIO"})
    world.ready().write()
    assert world.column("channel") == ["web"] * 2
    with pytest.raises(Refused, match="OwnFileIO cannot list"):
        world.sweep()


TAGS = """
import json, sys
from pyiceberg.io.pyarrow import PyArrowFileIO
from fill_assets.iceberg.store import Store
store = Store(PyArrowFileIO(json.loads(sys.argv[1])), None)
print(store.tag("gs://lake/file"), flush=True)
print(store.tag("gs://lake/file", like="xxh3:0"))
"""


@pytest.mark.system
def test_a_tag_on_google_is_the_etag_unless_a_hash_was_stored():
    """Arrow holds the interpreter's lock while it asks, so the client cannot share a process with the server."""
    with GoogleObject() as google:
        command = [sys.executable, "-c", TAGS, json.dumps(google.properties)]
        tags = subprocess.check_output(command, cwd=REPOSITORY, text=True, timeout=60).split()
    assert tags == [f"etag:{google.etag}", f"xxh3:{xxhash.xxh3_128_hexdigest(google.content)}"]
