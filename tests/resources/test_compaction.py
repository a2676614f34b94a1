import os

import pytest

from fill_assets.errors import FillError, Refused
from resources.compaction import Compaction, Setting
from tests.support.http_server import HANG_UP
from tests.support.rest_catalog import READ_ONLY_TOKEN

TABLE = "default.comments"


def test_a_run_in_progress_is_waited_out_and_the_setting_comes_back_exactly(cloudflare):
    compaction, said = Compaction(TABLE), []
    saved = compaction.setting()
    cloudflare.running_for = 3
    compaction.turn_off(said.append)
    assert (cloudflare.compaction["state"], len(said)) == ("disabled", 2)

    cloudflare.compaction["target_size_mb"] = "128"
    compaction.restore(saved)
    assert cloudflare.compaction == {"state": "enabled", "target_size_mb": "256"}


@pytest.mark.parametrize(
    ("method", "answer"),
    [
        ("POST", (200, {"success": True, "result": {}})),
        ("POST", (200, {"success": False})),
        ("POST", HANG_UP),
        ("GET", (200, {"success": True, "result": {}})),
        ("GET", (200, b"<html>")),
        ("GET", (500, {})),
    ],
)
def test_an_answer_that_cannot_be_confirmed_is_never_success(cloudflare, method, answer):
    cloudflare.fault = lambda request: request.method == method and answer
    with pytest.raises(Refused):
        Compaction(TABLE).turn_off(print)
    with pytest.raises(Refused):
        Compaction(TABLE).restore(Setting("disabled", "256"))


@pytest.mark.parametrize("of_catalog", [None, {"state": "enabled"}])
def test_a_table_with_no_setting_of_its_own_follows_the_catalogs(cloudflare, of_catalog):
    cloudflare.compaction, cloudflare.of_catalog = None, of_catalog
    compaction = Compaction(TABLE)
    saved = compaction.setting()
    compaction.turn_off(print)
    assert compaction.setting().state == "disabled"
    compaction.restore(saved)
    assert cloudflare.compaction == of_catalog


def test_waiting_ends_and_a_read_only_token_is_named(cloudflare):
    cloudflare.running_for, os.environ["FILL_WAIT_MINUTES"] = 99, "0"
    with pytest.raises(FillError, match="Gave up waiting"):
        Compaction(TABLE).turn_off(print)
    os.environ["R2_CATALOG_TOKEN"] = READ_ONLY_TOKEN
    with pytest.raises(Refused, match="read-only"):
        Compaction(TABLE).restore(Setting("enabled"))


def test_the_url_follows_from_the_catalogs():
    os.environ |= {
        "R2_MAINTENANCE_URL": "",
        "R2_CATALOG_TOKEN": "t",
        "R2_CATALOG_URI": "https://catalog.example/acc/bkt/",
    }
    assert Compaction("ns.t")._url == (
        "https://api.cloudflare.com/client/v4/accounts/acc/basin-catalog/bkt/namespaces/ns/tables/t/maintenance-configs"
    )
