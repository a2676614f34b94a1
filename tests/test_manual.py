"""Every command in the README is run: `ui` by the browser test, `pytest` by CI, and the rest here."""

import re
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.comments import key
from tests.support.minio import REPOSITORY
from tests.support.readme import COMMANDS, README, UI_COMMAND, in_bash

DEMO, TESTS, *REAL = (command for command in COMMANDS if command != UI_COMMAND)


def test_the_demo_prints_what_the_readme_shows():
    done = subprocess.run(in_bash(DEMO), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [shown] = re.findall(r"```text\n(.*?)```", README, re.DOTALL)
    assert set(shown.splitlines()) <= set(done.stdout.splitlines())


def test_ci_ends_with_the_readmes_test_command():
    assert (REPOSITORY / ".ci/run").read_text().splitlines()[-1] == TESTS


def test_the_commands_for_a_real_table_fill_one(lake, bucket, cloudflare, github):
    lake.standard(files=1)
    pq.write_table(pa.table({"key": [key(row["comment_id"]) for row in lake.before]}), "manifest.parquet")
    found = dict(github.states)

    done = subprocess.run(in_bash("\n".join(["unset SPICY_REGS_CATALOG_LOCK", *REAL])), capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith("The fill is complete.\n")
    assert (lake.rows(), github.states, cloudflare.compaction["state"]) == (lake.after(), found, "enabled")


def test_the_manuals_links_lead_somewhere_and_it_names_every_setting():
    for page in (REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    source = "".join(
        p.read_text() for top in ("fill_assets", "resources", "sensors") for p in (REPOSITORY / top).rglob("*.py")
    )
    settings = set(re.findall(r"\b(?:variable|required|number)\(\s*[\"'](\w+)", source))
    reference = (REPOSITORY / "docs/reference.md").read_text()
    internal = {"FILL_INPUTS", "GITHUB_STEP_SUMMARY", "PYICEBERG_HOME"}
    assert {name for name in settings if f"`{name}`" not in reference} == internal
