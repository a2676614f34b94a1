"""The CLI, a Dagster job and Python take one request, and give the same table, result and refusals."""

import json
import os
from pathlib import Path

import pytest
from pyiceberg.catalog import load_catalog

from fill_assets import FillError, backfill, open_fill
from fill_assets.cli.main import main
from fill_assets.definitions import Settings, build_definitions
from fill_assets.engine.report.result import as_data
from fill_assets.request import Request, RunOptions
from tests.support import faults
from tests.support.rest_catalog import TOKEN
from tests.support.world import World

pytestmark = pytest.mark.filterwarnings("ignore::fill_assets.FillWarning")
ROWS = [[(1, "DE"), (2, "FR", "old")], [(3, "DE", "old")]]
WEB = {"set": ["channel = 'web'"], "key": "order_id", "name": "the fill"}
REQUESTS = {
    "a file": ({"from": "v.csv", "key": "order_id=Ref", "overwrite": ["channel"], "name": "the fill"}, None),
    "one batch at a time": (WEB | {"overwrite": ["channel"], "batch_bytes": 1, "max_batches": 1}, "batch"),
    "a dry run": (WEB | {"dry_run": True, "where": ["country=DE"]}, None),
    "a new column": ({"set": ["twice = 2 * order_id"], "add_columns": True, "by_file": False, "name": "x"}, None),
    "a misspelled column": ({"set": ["chanel = 'web'"]}, "has no column chanel"),
    "two sources": ({"from": "v.csv", "from_table": "default.orders"}, "a fill has one source"),
    "an empty path": ({"from": "", "key": "order_id"}, "Give a path"),
    "no columns": ({"from": "v.csv", "key": "order_id=Ref", "columns": [""]}, "is empty"),
    "a batch with nothing to clear": (WEB | {"batch": 0}, "only says what"),
    "a part of a preview": (WEB | {"preview": "p", "max_batches": 1}, "commits the whole fill to a branch"),
    "too few writers": (WEB | {"writers": 0}, "Give at least 1"),
}


def as_flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            for each in value if isinstance(value, list) else [value]:
                yield from (f"--{flag}", str(each))


@pytest.fixture
def front_ends(cli, capsys, instance):
    """Each takes a world and options, and gives the result as data or else the refusal."""

    def in_the_shell(world, options):
        capsys.readouterr()
        code = main(["run", "--workdir", str(world.work.root), "--json", *as_flags(options)])
        out, err = capsys.readouterr()
        return err if code else json.loads(out)

    def in_dagster(world, options):
        job = build_definitions(Settings(world.work.root), archive=False).resolve_job_def("prepare_and_commit")
        config = {
            "ops": {"fill_table": {"config": options | {"audit": False}}},
            "resources": {"reporter": {"config": {"as_json": True}}},
        }
        capsys.readouterr()
        run = job.execute_in_process(config, instance, raise_on_error=False)
        return (
            json.loads(capsys.readouterr().out)
            if run.success
            else run.failure_data_for_node("fill_table").error.message
        )

    def in_python(world, options):
        arguments = {name: value for name, value in options.items() if name != "from"}
        try:
            return as_data(backfill(world.table, options.get("from"), workdir=world.work.root, **arguments))
        except FillError as refusal:
            return str(refusal)

    return in_the_shell, in_dagster, in_python


def comparable(result):
    """Less what names a table's snapshots, a work directory or a time."""
    own = (
        "prepare_id",
        "fill_sha256",
        "table_uuid",
        "snapshot",
        "prepared_at",
        "started_at",
        "request_digest",
        "basis",
        "catalog",
    )
    counts = {name: value for name, value in result["counts"].items() if name not in own}
    commits = [(commit["batch"], commit["rows_changed"]) for commit in result["commits"]]
    sample = sorted((line["column"], line["before"], line["after"]) for line in result["sample"])
    return result | {"workdir": None, "counts": counts, "commits": commits, "sample": sample}


@pytest.mark.parametrize(("options", "refusal"), REQUESTS.values(), ids=REQUESTS)
def test_each_front_end_gives_the_same_table_and_the_same_answer(tmp_path, front_ends, options, refusal):
    Path("v.csv").write_text("Ref,channel\n1,web\n2,shop\n3,\n3,app\n")
    tables, answers = [], []
    for number, front_end in enumerate(front_ends):
        world = World(tmp_path / str(number)).orders(*ROWS)
        answers.append(front_end(world, options))
        tables.append(world.table.scan().to_arrow().sort_by("order_id").to_pylist())

    assert tables[0] == tables[1] == tables[2]
    if refusal:
        assert [refusal in answer for answer in answers] == [True] * 3, answers
    else:
        assert comparable(answers[0]) == comparable(answers[1]) == comparable(answers[2])
        assert answers[0]["rows_to_fill"] > 0


def test_every_option_of_a_run_is_a_flag_a_field_and_an_argument(cli):
    os.environ["COLUMNS"] = "250"
    declared = {option.name for option in (*Request.declared(), *RunOptions.declared())}
    [op] = build_definitions().resolve_job_def("prepare_and_commit").nodes
    assert declared == set(op.definition.config_field.config_type.fields) - {"table", "catalog"}
    arguments = set(backfill.__signature__.parameters) - {"table", "values", "workdir", "job"}
    assert declared - {"from", "from_table"} == arguments
    shown = cli("run", "--help")[1]
    assert [name for name in declared if f"--{name.replace('_', '-')}" not in shown] == []


def test_an_unknown_option_is_an_error_with_the_nearest_names(world):
    with pytest.raises(FillError, match=r"no option overwrit\. The nearest names are overwrite"):
        backfill(world.orders(*ROWS).table, overwrit="channel", **WEB)


@pytest.mark.system
def test_the_sites_catalog_needs_the_lock_under_any_name(rest, cli):
    rest.orders(*ROWS)
    Path(".pyiceberg.yaml").write_text(f"catalog:\n  mine:\n    uri: {rest.front.url}/\n    token: {TOKEN}\n")
    holder = os.environ.pop("SPICY_REGS_CATALOG_LOCK")
    code, output = cli("run", "--workdir", rest.work.root, "--catalog", "mine", *as_flags(WEB))
    assert (code, "needs the writers' lock" in output, rest.column("channel")[0]) == (1, True, None)

    os.environ["SPICY_REGS_CATALOG_LOCK"] = holder
    assert cli("run", "--workdir", rest.work.root, "--catalog", "mine", *as_flags(WEB))[0] == 0
    result = open_fill(
        load_catalog("mine", uri=rest.front.url, token=TOKEN).load_table(rest.name), workdir=rest.work.root
    )
    with pytest.raises(FillError, match="expected_snapshot"):
        result.undo()
    assert result.undo(expected_snapshot=rest.snapshot_id).rows_restored == 1


def test_the_undo_of_an_archives_batch_needs_the_lock_whatever_was_prepared_since(world):
    world.standard(files=1).prepare()
    world.write()
    world.prepare(set="zz = 1", add_columns=True)
    snapshot, holder = world.snapshot_id, os.environ.pop("SPICY_REGS_CATALOG_LOCK")
    with pytest.raises(FillError, match="SPICY_REGS_CATALOG_LOCK"):
        world.undo(0)
    assert world.snapshot_id == snapshot
    os.environ["SPICY_REGS_CATALOG_LOCK"] = holder
    world.undo(0)
    assert world.rows() == world.before


def test_an_empty_list_of_conditions_does_not_mean_the_whole_table(world):
    with pytest.raises(FillError, match="is empty"):
        backfill(world.orders(*ROWS).table, where=[], **WEB)


def test_a_preview_of_nothing_leaves_no_other_fill_on_its_branch(world):
    backfill(world.orders(*ROWS).table, set="channel = 'web'", preview="p")
    result = backfill(world.table, set="country = 'x'", preview="p")
    assert (result.preview, list(world.table.refs()), world.column("channel")) == (None, ["main"], [None, "old", "old"])


def test_all_or_nothing_holds_when_a_killed_write_is_resumed(world):
    world.orders(*ROWS).prepare(overwrite="channel", **WEB)
    faults.crashed(lambda: faults.at_boundary(0, faults.crash), lambda: world.write(by_file=False))
    world.write()
    assert (len(world.commits()), world.column("channel")) == (1, ["web"] * 3)


def test_all_or_nothing_holds_for_the_write_after_a_dry_run(world):
    backfill(
        world.orders(*ROWS).table, workdir=world.work.root, dry_run=True, by_file=False, overwrite="channel", **WEB
    )
    world.write()
    assert (len(world.commits()), world.column("channel")) == (1, ["web"] * 3)


def test_a_result_acts_on_no_other_fill(world):
    first = backfill(world.orders(*ROWS).table, **WEB)
    second = backfill(world.table, set="note = 'x'")
    with pytest.raises(FillError, match="takes no `fill`"):
        second.undo(fill=first.name)
    with pytest.raises(FillError, match="cannot be True"):
        backfill(world.table, set="note = 'y'", overwrite=True)
    assert (world.column("channel"), world.column("note")) == (["web", "old", "old"], ["x"] * 3)


def test_diff_never_overwrites_the_source(world, cli):
    Path("v.csv").write_text(values := "order_id,channel\n1,web\n")
    world.orders(*ROWS).prepare(values="v.csv", key="order_id")
    assert (cli("diff", "--workdir", world.work.root, "--out", "v.csv")[0], Path("v.csv").read_text()) == (2, values)


@pytest.mark.system
def test_a_write_that_stops_with_work_left_prints_what_landed(world, capsys):
    world.orders(*ROWS).prepare(overwrite="channel", **WEB)
    capsys.readouterr()
    assert main(["write", "--workdir", str(world.work.root), "--json", "--batch-bytes=1", "--max-batches=1"]) == 3
    assert len(json.loads(capsys.readouterr().out)["commits"]) == 1


@pytest.mark.system
def test_each_command_prints_its_result_as_json(world, cli, capsys):
    world.orders(*ROWS)
    results = {}
    for command, flags in (("prepare", as_flags(WEB)), ("write", ()), ("audit", ()), ("undo", ("--fill", "the fill"))):
        capsys.readouterr()
        assert main([command, "--workdir", str(world.work.root), "--json", *flags]) == 0
        results[command] = json.loads(capsys.readouterr().out)
    assert (results["prepare"]["outcome"], results["write"]["outcome"]) == ("forecast", "written")
    assert (results["audit"]["commits"], results["undo"]["rows_restored"]) == (results["write"]["commits"], 1)


def test_doctor_needs_no_work_directory(world, cli):
    world.orders(*ROWS)
    code, output = cli("doctor")
    assert (code, "Iceberg v2, 3 rows" in output, Path("fill-work").exists()) == (0, True, False), output
