import os

import pyarrow as pa

from fill_assets.state.workdir import WorkDir


def findings(output):
    return {line[4:18].strip(): line[:4].strip() for line in output.splitlines() if line[:4].strip() in ("ok", "FIX")}


SUBJECTS = ["archive", "catalog", "table format", "columns", "bucket", "compaction", "disk", "lock"]


def test_a_sound_set_up_passes_and_nothing_is_written(lake, bucket, cloudflare, github, minio, cli):
    stored = lake.standard(files=1).stored()
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    code, output = cli("doctor", "--workdir", lake.work.root)

    assert (code, findings(output)) == (0, dict.fromkeys(SUBJECTS, "ok")), output
    assert {request.method for api in (lake.front, cloudflare, github) for request in api.requests} == {"GET"}
    assert (lake.stored(), minio.objects(bucket)) == (stored, set())


def test_each_problem_is_named_with_its_remedy(world, cli, monkeypatch):
    world.create(properties={"format-version": "1"}).table.update_schema().delete_column("subtype").commit()
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    monkeypatch.setattr(WorkDir, "free_bytes", lambda work: 1)
    code, output = cli("doctor", "--workdir", world.work.root)

    assert (code, findings(output)) == (
        1,
        {s: "FIX" for s in SUBJECTS if s not in ("bucket", "compaction")} | {"catalog": "ok"},
    )
    for remedy in ("no raw-data/", "format v1", "no column subtype", "lock acquire"):
        assert remedy in output
    assert findings(cli("doctor", "--workdir", world.work.root, "--table", "no.table")[1])["catalog"] == "FIX"


def test_any_other_table_is_spared_the_checks_of_the_archive_r2_and_github(world, cli):
    world.owner.create_table("default.orders", pa.schema([("order_id", pa.int64())]))
    del os.environ["SPICY_REGS_CATALOG_LOCK"]
    code, output = cli("doctor", "--workdir", world.work.root, "--table", "default.orders")
    assert (code, findings(output)) == (0, dict.fromkeys(["catalog", "table format", "disk"], "ok")), output


def test_r2s_missing_settings_are_named(rest, cli):
    assert "R2_ENDPOINT is not set" in cli("doctor", "--workdir", rest.standard(files=1).work.root)[1]
