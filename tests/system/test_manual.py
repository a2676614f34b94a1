"""The manual's examples are run, and print what it shows. The browser test runs `ui`, and CI runs `pytest`."""

import os
import re
import runpy
import shlex
import subprocess

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog import load_catalog
from typer.main import get_command

from fill_assets.cli.app import app
from fill_assets.definitions import build_definitions
from tests.support.comments import key
from tests.support.manual import blocks, commands, in_bash
from tests.support.minio import REPOSITORY
from tests.support.world import ORDERS

DEMO, TESTS, *ANY_TABLE, _ = commands("README.md")
PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
GENERATOR = runpy.run_path(str(REPOSITORY / "docs/reference/generate.py"))


@pytest.fixture
def typed(cli):
    """Run one of the manual's commands in this process, and return what it printed."""

    def run(command):
        code, output = cli(*shlex.split(command.partition("fill-comment-fields ")[2]))
        assert code == 0, f"{command}\n{output}"
        return output

    return run


def test_the_demo_prints_what_the_readme_shows():
    done = subprocess.run(in_bash(DEMO), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [(_, shown)] = blocks("README.md", "text")
    assert set(shown.splitlines()) <= set(done.stdout.splitlines())


def test_ci_ends_with_the_readmes_test_command_and_the_system_tier():
    assert (REPOSITORY / ".ci/run").read_text().splitlines()[-2:] == [TESTS, f"{TESTS} -m system"]


def test_the_readmes_three_lines_and_its_call_fill_a_table(typed):
    assert "979 rows changed as planned" in list(map(typed, ANY_TABLE))[-1]

    table = load_catalog("sandbox", uri="sqlite:///work/shop/sandbox/catalog.db").load_table("shop.orders")
    [(_, call)] = blocks("README.md", "python")
    exec(call, {"table": table})
    rows = table.scan().to_arrow().to_pylist()
    assert [row["email_lower"] == row["email"].lower() for row in rows] == [True] * 1000


def test_the_tutorial_leads_from_a_csv_to_a_commit_and_back(typed):
    printed, names = "", {}
    for language, block in blocks("docs/tutorial.md", "sh", "text", "python"):
        if language == "sh":
            printed = "".join(typed(line) for line in block.splitlines())
        elif language == "text":
            assert set(block.splitlines()) <= set(printed.splitlines())
        else:
            exec(block, names)
    rows = names["table"].scan().to_arrow().to_pylist()
    assert len(names["result"].commits) == 1
    assert {row["channel"] for row in rows} == {None}
    assert all(row["email_lower"] == (row["email"].lower() if row["country"] == "DE" else None) for row in rows)


def test_the_runbook_fills_a_table_from_a_workstation(lake, bucket, cloudflare, github, typed):
    lake.standard(files=1)
    pq.write_table(pa.table({"key": [key(row["comment_id"]) for row in lake.before]}), "manifest.parquet")
    found = dict(github.states)
    del os.environ["SPICY_REGS_CATALOG_LOCK"]

    for command in (line for line in commands("docs/comments/runbook.md") if "work/real" in line):
        if command.startswith("eval"):
            printed = subprocess.check_output(in_bash(f"{command}; printenv SPICY_REGS_CATALOG_LOCK"), text=True)
            os.environ["SPICY_REGS_CATALOG_LOCK"] = printed.strip()
        else:
            printed = typed(command)

    assert printed.endswith("The fill is complete.\n")
    assert (lake.rows(), github.states, cloudflare.compaction["state"]) == (lake.after(), found, "enabled")


def test_one_deployment_fills_two_tables_beside_its_own_assets(world, instance):
    world.owner.create_namespace("shop")
    for name in ("orders", "returns"):
        world.owner.create_table(f"shop.{name}", ORDERS).append(pa.Table.from_pylist([{"order_id": 1}], ORDERS))
    exec(blocks("docs/guides/dagster.md", "python")[0][1], names := {})
    dg.Definitions.validate_loadable(defs := names["defs"])

    for name in ("orders", "returns"):
        config = {"ops": {f"{name}_prepare_fill": {"config": {"set": f"channel = '{name}'"}}}}
        defs.resolve_job_def(f"{name}_prepare_for_review").execute_in_process(config, instance)
    for name in ("orders", "returns"):
        defs.resolve_job_def(f"{name}_commit_every_batch").execute_in_process(instance=instance)
        assert world.owner.load_table(f"shop.{name}").scan().to_arrow()["channel"].to_pylist() == [name]
        made = instance.get_materialized_partitions(dg.AssetKey([name, "batch_commits"]))
        assert (len(made), set(instance.get_dynamic_partitions(f"{name}_batches"))) == (1, made)
    assert {key.path[0] for key in defs.resolve_all_asset_keys()} == {"orders", "returns", "your_own_asset"}
    assert {sensor.name.partition("_")[0] for sensor in defs.sensors} == {"orders", "returns"}


def test_the_manual_names_the_op_under_which_each_jobs_config_goes():
    page = (REPOSITORY / "docs/guides/dagster.md").read_text()
    listed = re.findall(r"(?m)^\| `(\w+)` \| `(\w+)` \| It", page)
    defs = build_definitions(name="orders", archive=False)
    assert (len(listed), "`orders_fill_table`" in page) == (8, True)
    assert all(defs.resolve_job_def(f"orders_{job}").has_node_named(f"orders_{op}") for job, op in listed)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings], page.name


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    unlisted = [page.name for page in PAGES if f"({page.relative_to(REPOSITORY)})" not in readme]
    assert unlisted == ["README.md"]


def test_the_page_of_options_is_current():
    assert GENERATOR["PAGE"].read_text() == GENERATOR["page"](), "Run docs/reference/generate.py."


def test_the_page_of_options_has_the_flags_of_each_command():
    general = {"--workdir", "--catalog", "--table", "--archive", "--json", "--job"}
    own = {"diff": {"--column", "--out", "--fill"}, "plan": {"--shape"}}
    for name, models in GENERATOR["COMMANDS"].items():
        listed = {f"--{option.flag}" for model in models for option in model.declared()}
        taken = {parameter.opts[0] for parameter in get_command(app).commands[name].params}
        assert taken - general == listed | own.get(name, set()), name


def test_the_reference_names_every_setting():
    source = "".join(
        p.read_text() for top in ("fill_assets", "resources", "sensors") for p in (REPOSITORY / top).rglob("*.py")
    )
    settings = set(re.findall(r"\b(?:variable|required|number)\(\s*[\"'](\w+)", source))
    pages = ("docs/reference/commands.md", "docs/comments/reference.md")
    reference = "".join((REPOSITORY / page).read_text() for page in pages)
    internal = {"FILL_INPUTS", "GITHUB_STEP_SUMMARY", "PYICEBERG_HOME"}
    assert {name for name in settings if f"`{name}`" not in reference} == internal
