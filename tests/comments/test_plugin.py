import pytest


@pytest.mark.parametrize(("table", "advises_plan"), [("default.comments", True), ("blog.comments", False)])
def test_status_advises_plan_only_for_the_sites_table(tmp_path, monkeypatch, cli, table, advises_plan):
    monkeypatch.setenv("FILL_TABLE", table)
    (work := tmp_path / "work").mkdir()
    code, output = cli("status", "--workdir", work)
    assert (code, "fill-comment-fields plan" in output) == (0, advises_plan), output
