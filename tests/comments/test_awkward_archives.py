import os
import threading

from resources.archive import Archive
from tests.support.comments import key, source
from tests.support.http_server import Server
from tests.support.minio import FaultyProxy, s3_error


def fetched(archive, keys):
    found = {}
    archive.fetch(keys, lambda key, etag, body: found.update({key: len(body)}), found.__setitem__)
    return found


def test_one_forbidden_object_is_listed_and_its_chunk_goes_on(world, minio):
    bucket = minio.public_copy(world.publish({key(n): source(str(n)) for n in range(2)}).root / "archive")
    with FaultyProxy(
        minio, lambda request: request.path.endswith("/1.json") and s3_error(403, "AccessDenied")
    ) as proxy:
        found = fetched(Archive(bucket, proxy.url), [key(0), key(1)])
    assert (found[key(0)], found[key(1)].partition(":")[0]) == (len(source("0")), "forbidden")


def test_the_endpoint_of_the_users_own_storage_does_not_redirect_the_archive(world, minio):
    bucket = minio.public_copy(world.publish({key(0): source("0")}).root / "archive")
    with FaultyProxy(minio) as elsewhere:
        os.environ["AWS_ENDPOINT_URL_S3"] = elsewhere.url
        assert fetched(Archive(bucket, minio.url), [key(0)]) == {key(0): len(source("0"))}
    assert elsewhere.requests == []


def test_unavailable_markers_are_counted(world, cli):
    world.publish({key(0): source("0"), key(1).replace(".json", "_UNAVAILABLE"): b""})
    assert "1 _UNAVAILABLE markers" in cli("plan", "--workdir", world.work.root)[1]


def test_only_a_few_large_objects_are_in_flight_at_once():
    """A socket holds less than one of these bodies, so the server knows how many are being taken in."""
    body, sent, seen, mutex = bytes(15 << 20), [], [], threading.Lock()

    class Large(Server):
        def answer(self, request):
            return 200, body, {"ETag": '"x"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}

        def sent(self):
            with mutex:
                sent.append(1)

    with Large() as server:
        archive = Archive("s3://large", server.url)
        archive.fetch(map(key, range(24)), lambda *_: seen.append(len(sent) - len(seen)), print)
    assert (len(seen), max(seen) <= 6) == (24, True), seen
