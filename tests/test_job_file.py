"""A job file gives the options of a run, wherever it is run from."""

import os
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from fill_assets import FillError, backfill, history
from fill_assets.job_file import JobFile
from fill_assets.request import RunOptions, request_and
from fill_assets.settings import Settings

WEB = "key = 'order_id'\nset = \"channel = 'web'\"\n"


def job(text, name="jobs/web.toml", encoding="utf-8"):
    (path := Path(name).resolve()).parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def asked(text, **flags):
    return request_and(RunOptions, JobFile.read(job(text)).options(flags))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_an_editor_saves_it(encoding):
    file = JobFile.read(job("key = 'id'\r\nset = '''\r\ncity = 'Köln'\r\n'''\r\n", encoding=encoding))
    assert file.options({}) == {"name": "web", "recurring": True, "key": "id", "set": "city = 'Köln'\n"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("key = 'id'\ntable = air.flights\n", r"web\.toml is not valid TOML: .*line 2"),
        ("overwrit = 'a'", "key overwrit, which is no option. The nearest names are overwrite"),
        ("add-columns = true", "nearest names are add_columns"),
        ("tabel = 'a.b'", "nearest names are table"),
        ("workdir = 5", "workdir is empty or is not text"),
        ("set = \"city = 'Köln'\"", "is not UTF-8"),
        ("from = 's3://me:hunter2@lake/v.csv'", "from holds a secret.*in the environment"),
    ],
)
def test_a_bad_file_gets_a_short_error(text, message):
    with pytest.raises(FillError, match=message) as refusal:
        JobFile.read(job(text, encoding="cp1252"))
    assert (refusal.value.exit_code, "hunter2" in str(refusal.value)) == (2, False)


def test_paths_are_relative_to_the_file_and_those_of_flags_to_the_current_folder(tmp_path):
    assert asked("from = 'v.csv'")[0].source.path == str(tmp_path / "jobs/v.csv")
    assert asked("from = 's3://lake/v.csv'")[0].source.path == "s3://lake/v.csv"
    assert asked("from = 'v.csv'", **{"from": "w.csv"})[0].source.path == str(tmp_path / "w.csv")
    request, options = asked("reads = 'parts'\nprofile = 'all'\nmanifest = 'm.csv'")
    assert (request.source.reads, request.source.profile) == ("parts", "all")
    assert options.manifest == str(tmp_path / "jobs/m.csv")
    assert asked("call = 'a = geo:f'")[1].module_dir == str(tmp_path / "jobs")
    assert asked("call = 'a = geo:f'", call="a = geo:g")[1].module_dir is None


def test_a_flag_replaces_its_key_and_a_source_replaces_one_of_another_kind():
    text = "from = 'v.csv'\nnull = 'NA'\nwhere = ['a=1', 'b=2']\nadd_columns = true\nname = 'ours'"
    request, _ = asked(text, from_table="shop.tiers", where=["c=3"], add_columns=False)
    assert request.as_config() == {"from_table": "shop.tiers", "where": ["c=3"], "name": "ours"}
    assert asked(text, **{"from": "w.csv"})[0].source.null == ("NA",)


def test_the_work_directory_never_depends_on_the_current_folder(tmp_path):
    def workdir(text, flag=None):
        return str(JobFile.read(job(text)).settings(Settings(flag)).workdir)

    assert workdir("") == str(tmp_path / "jobs/fill-work/web")
    os.environ["FILL_WORKDIR"] = "s3://lake/fills"
    assert [workdir(""), workdir("workdir = 'w'"), workdir("workdir = 'w'", "mine")] == [
        "s3://lake/fills",
        str(tmp_path / "jobs/w"),
        "mine",
    ]
    os.environ["FILL_WORKDIR"] = "work"
    with pytest.raises(FillError, match="could be in the current folder or beside"):
        workdir("")


@pytest.mark.system
def test_the_command_needs_no_other_flag_and_a_flag_turns_a_switch_off(world, cli):
    world.orders([(1, "DE")])
    Path("jobs").mkdir()
    Path("jobs/.env").write_text(f"FILL_CATALOG={os.environ.pop('FILL_CATALOG')}")
    Path("jobs/job_regions.py").write_text("def of(country) -> str:\n    return country.lower()\n")
    path = job(f"table = '{os.environ.pop('FILL_TABLE')}'\ncall = 'region = job_regions:of'\nadd_columns = true")

    code, output = cli("run", "--job", path, "--no-add-columns")
    assert (code, "has no column region" in output) == (1, True), output
    code, output = cli("run", "--job", path)
    assert code == 0, output
    assert world.column("region") == ["de"]
    assert [line.name for line in history(workdir="jobs/fill-work/web")] == ["web"]

    del os.environ["FILL_CATALOG"]
    assert ["web" in cli(command, "--job", path)[1] for command in ("history", "undo")] == [True, True]
    assert world.column("region") == [None]
    code, output = cli("status", "--job", path)
    assert (code, "Undone" in output) == (0, True), output


@pytest.mark.system
def test_prepare_and_write_each_take_their_part_of_the_file(world, cli):
    world.orders([(1, "DE")], [(2, "FR")])
    path = job(f"{WEB}batch_bytes = 1")
    assert (cli("prepare", "--job", path)[0], world.column("channel")) == (0, [None, None])
    assert (cli("write", "--job", path)[0], world.column("channel")) == (0, ["web", "web"])
    assert len(world.commits()) == 2


def test_in_python_an_argument_wins_over_the_file(world, tmp_path):
    world.orders([(1, "DE"), (2, "FR")])
    result = backfill(world.table, job=job(f"{WEB}where = {{country = 'DE'}}"), where={"country": "FR"})
    assert (result.name, result.workdir) == ("web", tmp_path / "jobs/fill-work/web")
    assert world.column("channel") == [None, "web"]


def test_a_job_never_gets_the_module_of_another_that_has_the_same_name(world):
    world.orders([(1, "DE")])
    for column in ("channel", "note"):
        job(f"call = '{column} = job_twin:of'", f"{column}/job.toml")
        Path(column, "job_twin.py").write_text(f"def of(country):\n    return '{column}'\n")
    backfill(world.table, job="channel/job.toml")
    with pytest.raises(FillError, match="has another module job_twin"):
        backfill(world.table, job="note/job.toml")
    del sys.modules["job_twin"]
    assert (world.column("channel"), world.column("note")) == (["channel"], [None])


@pytest.mark.parametrize("database", ["shop.db", "sqlite:///shop.db"])
def test_a_querys_file_and_a_database_file_are_beside_the_job_file(database, tmp_path):
    job("SELECT 1", "jobs/tiers.sql")
    source = asked(f"query = '@tiers.sql'\ndatabase = '{database}'")[0].source
    assert (source.query, source.database) == ("SELECT 1", str(tmp_path / "jobs/shop.db"))


@pytest.mark.parametrize("url", ["me:pw1@db/shop", "me:pw1/x@db/shop", "me@db/shop?password=pw1"])
def test_a_databases_password_is_refused_with_the_way_to_give_it(url):
    with pytest.raises(FillError, match=r"holds a password.*PGPASSWORD") as refusal:
        asked(f"query = 'SELECT 1'\ndatabase = 'postgresql://{url}'")
    assert "pw1" not in str(refusal.value)
    plain = "postgresql://me@db:5432/shop"
    assert asked(f"query = 'SELECT 1'\ndatabase = '{plain}'")[0].source.database == plain


def test_a_job_that_cannot_go_on_is_done_only_until_rows_come(world):
    world.orders([(1, 5)], schema=pa.schema({"id": pa.int64(), "price": pa.int64()}))
    cents = job("set = 'price = price * 100'\noverwrite = 'price'\nkey = 'id'\n")
    for _ in range(2):
        backfill(world.table, job=cents)
    world.append([{"id": 2, "price": 7}])
    with pytest.raises(FillError, match="cannot be carried on"):
        backfill(world.table, job=cents)
    assert world.column("price") == [500, 7]
