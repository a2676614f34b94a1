import hashlib
import json

import pyarrow.parquet as pq
import pytest

from fill_assets.comments.record.columns import FILL_COLUMNS
from fill_assets.comments.record.profile import BUILT_IN
from fill_assets.comments.stage.staging import stage
from fill_assets.errors import Refused
from fill_assets.reporter import Reporter
from fill_assets.storage import files
from tests.support import faults
from tests.support.comments import key, source


def test_the_staged_read_holds_each_copy_and_nothing_private(world, cli):
    secret = source("c", email="private@example.org", phone="555-0100", subtype="S")
    world.publish({key("c"): secret, key("c(1)"): secret, key("broken"): b"{"}).read()

    assert cli("stage", "--workdir", world.work.root, "--out", "D")[0] == 0

    path = world.root / "D" / "reads.parquet"
    table, sha256 = pq.read_table(path), hashlib.sha256(path.read_bytes()).hexdigest()
    assert table.column_names == ["key", "comment_id", "modify_date", *FILL_COLUMNS]
    assert table["key"].to_pylist() == [key("c(1)"), key("c")]
    assert "private@" not in str(table.to_pylist())
    assert (world.root / "D" / "reads.parquet.sha256").read_text() == f"{sha256}  reads.parquet\n"
    staging = json.loads((world.root / "D" / "staging.json").read_text())
    assert (staging["sha256"], staging["rows"], staging["unreadable"], staging["format_version"]) == (sha256, 2, 1, 1)


def test_a_file_that_changes_between_its_check_and_its_place_is_not_kept(world, monkeypatch):
    world.publish({key("c"): source("c")}).read()
    monkeypatch.setattr(files, "sync", lambda path: path.is_file() and faults.flip(path))
    with pytest.raises(Refused, match="No new file was kept"):
        stage(world.work, world.root / "D", BUILT_IN["all"], Reporter())
    assert list((world.root / "D").iterdir()) == []
