"""A work directory's bucket on Google Cloud Storage."""

import json
import os
from email.utils import formatdate
from functools import partial
from unittest.mock import patch

import pytest

from fill_assets.errors import Refused
from fill_assets.storage import buckets
from fill_assets.storage.buckets import CloudBucket
from tests.support.http_server import Server


class Google(Server):
    """Exchanges one subject token for an access token, and serves any object to the holder of that."""

    def answer(self, request):
        if request.path == "/token" and b"a-subject-token" in request.body:
            return 200, {"access_token": "an-access-token", "token_type": "Bearer", "expires_in": 3600}
        if request.path == "/token":
            return 400, {"error": "invalid_grant"}
        if request.token != "an-access-token":
            return 401, b""
        return 200, b"1", {"ETag": '"1"', "Last-Modified": formatdate(usegmt=True), "x-goog-generation": "1"}


@pytest.fixture
def subject_token(tmp_path):
    """The file of a federated identity's own token."""
    for name in [name for name in os.environ if name.startswith("GOOGLE_")]:
        del os.environ[name]
    with Google() as google:
        federation = {
            "type": "external_account",
            "audience": "a-pool",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{google.url}/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (tmp_path / "federation.json").write_text(json.dumps(federation))
        os.environ |= {
            "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "federation.json"),
            "GOOGLE_CLOUD_PROJECT": "a-project",
        }
        with patch.object(buckets, "GCSStore", partial(buckets.GCSStore, base_url=google.url)):
            yield tmp_path / "subject"


def test_federated_credentials_reach_the_bucket(subject_token):
    subject_token.write_text("a-subject-token")
    assert CloudBucket("gs", "lake").get("a").content == b"1"


def test_an_identity_that_google_turns_down_is_refused(subject_token):
    subject_token.write_text("another-token")
    with pytest.raises(Refused, match=r"invalid_grant.* GOOGLE_APPLICATION_CREDENTIALS"):
        CloudBucket("gs", "lake").get("a")
