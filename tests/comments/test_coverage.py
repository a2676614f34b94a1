"""A fill covers no row that the read has left out, whether it draws on the parts or on a staged read."""

import shutil

import pytest

from fill_assets.comments.read.plan import plan
from fill_assets.comments.record.profile import BUILT_IN
from fill_assets.comments.record.scope import PlanScope
from fill_assets.comments.stage.staging import stage
from fill_assets.errors import Refused
from fill_assets.reporter import Reporter
from tests.support.comments import key, row, source

DOCKETS = ("A-1", "A-2", "B-1")


@pytest.fixture
def three_dockets(world):
    world.publish({key(docket, docket[0], docket): source(docket, subtype="S") for docket in DOCKETS})
    return world.create([row(docket, docket_id=docket, agency_code=docket[0]) for docket in DOCKETS])


def read(world, *scopes):
    for scope in scopes:
        plan(world.work, world.archive, None, "s3", scope)
    world.read_planned()


@pytest.mark.parametrize("on_a_runner", [False, True], ids=["parts", "fetched"])
@pytest.mark.parametrize(
    ("planned", "covered", "wider"),
    [
        ([PlanScope("docket", "A-1")], [({"docket": "A-1"}, 1)], [{}, {"agency": "A"}, {"docket": "B-1"}]),
        (
            [PlanScope("agency", "A")],
            [({"agency": "A"}, 2), ({"docket": "A-2"}, 1)],
            [{}, {"filter": "docket_id > 'A-1'"}],
        ),
        ([PlanScope("docket", "A-1"), PlanScope("docket", "B-1")], [({"filter": "docket_id <> 'A-2'"}, 2)], [{}]),
    ],
)
def test_a_scope_that_is_wider_than_the_read_is_refused(three_dockets, on_a_runner, planned, covered, wider):
    world, flags = three_dockets, {}
    read(world, *planned)
    if on_a_runner:
        stage(world.work, world.root / "D", BUILT_IN["all"], Reporter())
        shutil.rmtree(world.work.root)
        flags = {"reads": shutil.copy(world.root / "D" / "reads.parquet", world.root)}
    for scope in wider:
        with pytest.raises(Refused, match=f"Only the comments of .*{planned[0].value}.* have been read"):
            world.prepare(**flags, **scope)
    for scope, rows in covered:
        assert world.prepare(**flags, **scope).rows_to_fill == rows


@pytest.mark.system
def test_the_whole_table_is_filled_after_a_pilot_once_the_rest_is_read(three_dockets, materialize):
    world, fill = three_dockets, ["fill", "fill_files", "fill_conflicts", "fill_refusals"]
    read(world, PlanScope("docket", "A-1"))
    assert materialize(["staged_reads"], "all", "profiles")[0].success
    world.prepare("A-1")
    world.write()
    assert not materialize(fill, "all", "scopes")[0].success

    read(world, PlanScope())
    assert materialize(fill, "all", "scopes")[0].success
    world.write()
    assert world.column("subtype") == ["S"] * 3
