"""A work directory's bucket on Azure."""

import base64
import os
import re
from unittest.mock import patch
from urllib.parse import unquote

import pytest

from fill_assets.state.workdir import WorkDir
from fill_assets.storage import buckets
from tests.support.blobs import AzureBlobs


@pytest.fixture(autouse=True)
def no_azure_settings(isolated):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        del os.environ[name]


@pytest.mark.parametrize(("name", "by_default"), [("AZURE_OPENAI_API_KEY", True), ("AZURE_STORAGE_SAS_TOKEN", False)])
def test_only_a_secret_for_storage_turns_the_default_credentials_off(name, by_default):
    os.environ[name] = "a-dummy-secret"
    with patch("obstore.auth.azure.AzureCredentialProvider"), patch.object(buckets, "AzureStore") as store:
        buckets._connect.__wrapped__("az", "lake")
    assert ("credential_provider" in store.call_args.kwargs) == by_default


def test_a_folder_with_empty_folders_in_it_does_not_stop_a_removal(tmp_path):
    def delete_in_a_batch(request):
        """As obstore asks for it. A refusal then comes inside an answer of 202."""
        if request.query.get("comp") != "batch":
            return None
        name = re.search(r"DELETE \S*/lake/(\S+)", unquote(request.body.decode()))[1]
        azure.blobs.pop(name, None)
        refusal = (
            "409 This operation is not permitted on a non-empty directory.\r\nx-ms-error-code: DirectoryIsNotEmpty"
        )
        statuses.append(refusal if name == "w/results" else "202 Accepted")
        part = f"Content-Type: application/http\r\nContent-ID: 0\r\n\r\nHTTP/1.1 {statuses[-1]}\r\n\r\n"
        return 202, f"--b\r\n{part}\r\n--b--\r\n".encode(), {"Content-Type": "multipart/mixed; boundary=b"}

    statuses = []
    with AzureBlobs() as azure:
        os.environ |= {
            "AZURE_STORAGE_ACCOUNT_NAME": "account",
            "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"a dummy key of the account").decode(),
            "AZURE_STORAGE_ENDPOINT": f"{azure.url}/account",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        azure.fault, azure.blobs = delete_in_a_batch, {"w/results/f/1.parquet": b"1", "w/report.html": b"2"}
        work = WorkDir.named("az://lake/w")
        for path in (work.results, work.report):
            work.cache.remote.delete(path)
    assert (azure.blobs, [status[:3] for status in statuses]) == ({}, ["202", "409", "202"])
