import os

from resources.workdir import WorkDir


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

    assert (code, findings(output)) == (1, dict.fromkeys(SUBJECTS, "FIX") | {"catalog": "ok"})
    for remedy in ("no raw-data/", "format v1", "no column subtype", "R2_ENDPOINT is not set", "lock acquire"):
        assert remedy in output
    assert findings(cli("doctor", "--workdir", world.work.root, "--table", "no.table")[1])["catalog"] == "FIX"
