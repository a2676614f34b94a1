"""A job is one asset, whose checks can each fail."""

from pathlib import Path

import dagster as dg
import pytest

from fill_assets import FillError
from fill_assets.definitions import build_job_asset
from fill_assets.request import UndoOptions
from tests.engine.undo.test_undo_proofs import misreading
from tests.support import faults

pytestmark = pytest.mark.system
PASSED = {"verified": True, "audit": True, "complete": True}
WEB = {"name": "web", "key": "order_id", "set": "channel = 'web'", "workdir": "work"}


def materialized(asset):
    """Whether the run succeeded, the rows that it says it changed, and its checks."""
    run = dg.materialize([asset], raise_on_error=False)
    rows = [event.materialization.metadata["rows changed"].value for event in run.get_asset_materialization_events()]
    return run.success, rows, {check.check_name: check.passed for check in run.get_asset_check_evaluations()}


def test_each_run_tells_what_it_did_and_one_with_nothing_to_do_is_green(world):
    world.orders([(1, "DE"), (2, "FR")])
    asset = build_job_asset(options=WEB)
    assert materialized(asset) == (True, [2], PASSED)
    assert materialized(asset) == (True, [0], PASSED)
    world.append([{"order_id": 3}])
    assert materialized(asset) == (True, [1], PASSED)
    assert (world.column("channel"), len(world.commits())) == (["web"] * 3, 2)


def test_several_jobs_follow_the_users_asset_beside_resources_of_any_name(world):
    world.orders([(1, "DE")])
    Path("my-note.toml").write_text("set = \"note = channel || '!'\"")

    @dg.asset(required_resource_keys={"catalog"})
    def loaded():
        world.append([{"order_id": 2}])

    web = build_job_asset(options=WEB, deps=[loaded], key=["shop", "channel"], group_name="shop")
    note = build_job_asset("my-note.toml", deps=[web], key_prefix="shop")
    defs = dg.Definitions([note, web, loaded], resources={"catalog": "ours", "work": "ours"})
    dg.Definitions.validate_loadable(defs)
    assert {key.to_user_string() for key in defs.resolve_all_asset_keys()} == {"loaded", "shop/channel", "shop/my_note"}
    assert defs.resolve_implicit_global_asset_job_def().execute_in_process().success
    assert world.column("note") == ["web!", "web!"]


def test_verified_fails_on_a_build_that_drops_a_row(world):
    world.orders([(1, "DE"), (2, "FR")])
    with faults.sabotaged("drops-a-row"):
        assert materialized(build_job_asset(options=WEB)) == (False, [], {"verified": False})
    assert world.column("channel") == [None, None]


def test_audit_fails_for_as_long_as_a_wrong_batch_stands(world):
    world.orders([(1, "DE", None, "Straße")])
    asset = build_job_asset(options=WEB)
    with misreading(), faults.row_writer():
        assert materialized(asset) == (False, [], {"audit": False})
    assert materialized(asset)[2]["audit"] is False
    world.service().undo(UndoOptions(fill="web"))
    assert materialized(build_job_asset(options=WEB | {"name": "anew"})) == (True, [1], PASSED)
    assert world.column("note") == ["Straße"]


def test_complete_warns_of_cells_that_are_left(world):
    world.orders([(1, "DE"), (2, "FR")])
    Path("v.csv").write_text("order_id,channel\n1,web\n2,web\n2,shop\n")
    asset = build_job_asset(options=WEB | {"set": None, "from": "v.csv", "audit": False})
    assert materialized(asset) == (True, [1], {"verified": True, "complete": False})


@pytest.mark.parametrize(
    ("options", "message"),
    [({"name": None}, "needs a name"), ({"dry_run": True}, "would not fill"), ({"sett": "a"}, "nearest names are set")],
)
def test_bad_options_are_refused_when_the_asset_is_defined(options, message):
    with pytest.raises(FillError, match=message):
        build_job_asset(options=WEB | options)
