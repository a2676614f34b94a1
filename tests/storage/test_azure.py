"""A work directory's bucket on Azure."""

import base64
import os
from unittest.mock import patch

import pytest

from fill_assets.state.workdir import WorkDir
from fill_assets.storage import buckets
from tests.support.blobs import AzureBlobs, azure_error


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
    def folders_stay(request):
        is_folder = request.method == "DELETE" and request.path.endswith("/results")
        return is_folder and azure_error(409, "DirectoryIsNotEmpty")

    with AzureBlobs() as azure:
        os.environ |= {
            "AZURE_STORAGE_ACCOUNT_NAME": "account",
            "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(b"a dummy key of the account").decode(),
            "AZURE_STORAGE_ENDPOINT": f"{azure.url}/account",
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        azure.fault, azure.blobs = folders_stay, {"w/results/f/1.parquet": b"1", "w/report.html": b"2"}
        work = WorkDir.named("az://lake/w")
        for path in (work.results, work.report):
            work.cache.remote.delete(path)
    assert azure.blobs == {}
