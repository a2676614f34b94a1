import os
import shlex

import pytest

from fill_assets.engine.sections import Section, as_text
from tests.support import faults


@pytest.mark.system
def test_after_a_pilot_it_names_the_scope_and_after_its_undo_the_whole_command(world, cli):
    work = ("--workdir", world.standard().work.root)
    assert cli("stage", *work, "--out", "a folder", "--profile", "attachments")[0] == 0
    assert (
        cli("prepare", *work, "--docket", "PILOT", "--profile", "attachments", "--reads", "a folder/reads.parquet")[0]
        == 0
    )
    assert cli("write", *work)[0] == 0
    output = cli("status", *work)[1]
    assert ("(docket=PILOT) are changed" in output, "complete" in output) == (True, False), output

    first = world.journal.prepare_id
    world.undo(0)
    os.chdir(world.work.root)
    assert cli(*shlex.split(cli("status", *work)[1].rpartition("Next: ")[2])[1:])[0] == 0
    assert world.journal.prepare_id.split("-")[1] != first.split("-")[1], "the rows are in other files now"
    output = cli("status", *work)[1]
    assert "Forecast: 3 rows of default.comments (docket=PILOT)" in output


def test_it_tells_of_a_stale_prepare_a_failed_audit_and_a_table_out_of_reach(world, cli):
    work = ("--workdir", world.standard(files=1).work.root)
    world.prepare()
    world.compact()
    assert "Stale: " in cli("status", *work)[1]

    world.prepare()
    with faults.sabotaged("overwrites-a-held-value"), faults.unverified():
        world.write()
    world.audit()
    world.append(world.before[:1])
    assert (
        f"undo --batch 0 --prepare {world.journal.prepare_id} --expected-snapshot {world.snapshot_id}"
        in cli("status", *work)[1]
    )

    world.owner.drop_table(world.name)
    code, output = cli("status", *work)
    assert (code, "The table was not looked at" in output) == (0, True)


def test_a_table_fits_the_terminal_and_loses_no_text():
    os.environ["COLUMNS"] = "60"
    text = as_text([Section.of("Wide", [{"row": "a" * 90, "count": 1234, "after": "b" * 190, "empty": ""}])])
    assert (max(map(len, text.splitlines())) <= 60, text.count("b"), "1,234" in text) == (True, 190, True)
