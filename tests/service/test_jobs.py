"""A named fill that is run again: what it reads, what it leaves behind, and that it equals a full run."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest
from pyiceberg.schema import Schema
from pyiceberg.types import LongType, NestedField, StringType

import fill_assets
from fill_assets.engine.commit.batch_writer import BatchWriter
from fill_assets.engine.prepare.batches import originals_of
from fill_assets.errors import FillError, Refused
from fill_assets.iceberg.positions import from_text
from fill_assets.iceberg.store import Store
from fill_assets.request import RunOptions, UndoOptions, request_and
from fill_assets.state.receipt import require_current

LOWER = {"set": "channel = lower(country)", "overwrite": "channel", "key": "order_id", "name": "job"}
NULLS = {"set": "channel = lower(country)", "key": "order_id"}
CALLED, FAILING = [], set()


@fill_assets.function(on_error="skip")
def lower(country):
    CALLED.append(country)
    if country in FAILING:
        raise ValueError("not now")
    return country.lower()


def echo(channel):
    return channel and channel + "!"


def run(world, **flags):
    return world.service().run(*request_and(RunOptions, flags))


def files(world):
    return {task.file.file_path for task in world.table.scan().plan_files()}


def stored(world):
    return {path for path in world.work.root.rglob("*") if path.is_file()}


def order(number, country, channel=None):
    return {"order_id": number, "country": country, "channel": channel}


@pytest.fixture
def opened(monkeypatch):
    paths, decoding = set(), Store.decoding
    monkeypatch.setattr(Store, "decoding", lambda self, path, *rest: paths.add(path) or decoding(self, path, *rest))
    return paths


@pytest.fixture
def job(world):
    run(world.orders([(1, "DE"), (2, "FR")], [(3, "IT")]), **LOWER)
    return world


def test_it_reads_only_the_files_that_came_since(job, opened):
    old = files(job)
    job.compact(as_replace=True)
    old |= files(job)
    job.append([order(4, "ES"), order(5, "PT", "wrong")])
    result = run(job, **LOWER)
    assert (job.column("channel"), opened & old) == (["de", "fr", "it", "es", "pt"], set())
    assert (result.counts["rows_not_read"], result.counts["catalog_rows"]) == (3, 5)


@pytest.mark.system
def test_a_compaction_of_a_file_that_was_not_covered_is_read(job):
    job.append([order(4, "ES")])
    job.compact(as_replace=True)
    run(job, **LOWER)
    assert job.column("channel") == ["de", "fr", "it", "es"]


def test_a_run_with_nothing_to_do_opens_and_leaves_nothing(job, opened):
    job.compact(as_replace=True)
    before = job.snapshot_id, stored(job), job.service().history(None)
    results = [run(job, **LOWER) for _ in range(2)]
    assert [(result.outcome, result.commits) for result in results] == [("nothing to fill", [])] * 2
    assert (opened, (job.snapshot_id, stored(job), job.service().history(None))) == (set(), before)
    assert job.service().if_quiet(*request_and(RunOptions, LOWER))


def test_a_filter_may_match_no_row_yet(world):
    flags = LOWER | {"filter": "country = 'ES'"}
    assert run(world.orders([(1, "DE")]), **flags).outcome == "nothing to fill"
    assert world.service().history(None) == []
    world.append([order(2, "ES")])
    run(world, **flags)
    assert world.column("channel") == [None, "es"]


def test_a_row_that_a_rollback_revives_is_filled(world):
    before = world.orders([(1, "DE"), (2, "FR", "fr")]).snapshot_id
    world.delete(1, key="order_id")
    run(world, **LOWER)
    world.roll_back(before)
    run(world, **LOWER)
    assert world.column("channel") == ["de", "fr"]


@pytest.mark.system
def test_a_column_that_was_dropped_and_added_again_is_filled_anew(job, capsys):
    job.table.update_schema().delete_column("channel").commit()
    job.table.update_schema().add_column("channel", StringType()).commit()
    run(job, **LOWER)
    assert (job.column("channel"), "This is a full run" in capsys.readouterr().out) == (["de", "fr", "it"], True)


@pytest.mark.system
def test_a_job_that_adds_its_column_is_quiet_next_time(world):
    flags = {"set": "twice = 2 * order_id", "add_columns": True, "name": "job"}
    run(world.orders([(1,)]), **flags)
    assert world.service().if_quiet(*request_and(RunOptions, flags))
    world.table.update_schema().delete_column("twice").commit()
    run(world, **flags)
    assert world.column("twice") == [2]


@pytest.mark.system
def test_a_source_may_change_and_may_match_no_new_row(world):
    flags = {"from": "v.csv", "key": "order_id", "overwrite": "channel", "name": "job"}
    Path("v.csv").write_text("order_id,channel\n1,web\n2,a\n2,b\n")
    run(world.orders([(1,), (2,)]), **flags)
    world.append([order(3, "ES")])
    assert [run(world, **flags).cells_left for _ in range(2)] == [1, 1]
    Path("v.csv").write_text("order_id,channel\n1,shop\n2,a\n")
    assert run(world, **flags).cells_left == 0
    Path("v.csv").write_text("order_id,channel\n9,shop\n")
    run(world, **flags)
    assert world.column("channel") == ["shop", "a", None]


@pytest.mark.system
def test_a_source_table_whose_columns_swap_names_has_changed(world):
    rows = pa.table({"order_id": [1], "channel": ["a"], "note": ["b"]})
    (source := world.owner.create_table("default.source", rows.schema)).append(rows)
    flags = {"from_table": "default.source", "key": "order_id", "columns": "channel", "overwrite": "channel"}
    run(world.orders([(1,)]), **flags, name="job")
    source.update_schema().rename_column("channel", "old").commit()
    source.update_schema().rename_column("note", "channel").commit()
    run(world, **flags, name="job")
    assert world.column("channel") == ["b"]


@pytest.mark.system
@pytest.mark.parametrize("predicate", ["random() < 2", "now() > DATE '2000-01-01'", "current_date IS NOT NULL"])
def test_chance_or_a_clock_makes_each_run_a_full_one(world, opened, predicate):
    run(world.orders([(1, "DE")]), **LOWER, filter=predicate)
    before = stored(world)
    opened.clear()
    run(world, **LOWER, filter=predicate)
    assert (opened, stored(world)) == (files(world), before)


@pytest.mark.system
def test_only_skipped_and_updated_rows_are_computed_again(world):
    flags = LOWER | {"set": None, "call": f"channel = {__name__}:lower"}
    FAILING.add("FR")
    run(world.orders([(1, "DE"), (2, "FR"), (3, "IT")]), **flags)
    before = stored(world)
    assert (run(world, **flags).cells_left, stored(world)) == (1, before)
    FAILING.clear()
    CALLED.clear()
    world.delete(3, key="order_id")
    world.append([order(3, "ES", "it")])
    run(world, **flags)
    assert (world.column("channel"), sorted(CALLED)) == (["de", "fr", "es"], ["ES", "FR"])


@pytest.mark.system
def test_a_function_sees_what_the_last_run_filled(world):
    world.orders([(1, "DE")])
    for _ in range(2):
        run(world, **NULLS, call=f"note = {__name__}:echo", name="job")
    assert world.column("note") == ["de!"]


@pytest.mark.system
def test_a_closure_may_have_changed(world):
    world.orders([(1, "DE")])
    for suffix in "ab":
        formulas = {"channel": (lambda end: lambda country: country + end)(suffix)}
        fill_assets.backfill(world.table, set=formulas, overwrite="channel", name="job", workdir=world.work.root)
    assert world.column("channel") == ["DEb"]


@pytest.mark.system
def test_after_an_undo_it_goes_on_only_when_told_to(job):
    job.service().undo(UndoOptions(fill="job"))
    with pytest.raises(Refused, match=r"once with .*--again"):
        run(job, **LOWER)
    run(job, **LOWER, again=True)
    job.append([order(4, "ES")])
    assert (run(job, **LOWER).outcome, job.column("channel")) == ("written", ["de", "fr", "it", "es"])


@pytest.mark.system
def test_a_forgotten_job_is_not_quiet(job):
    job.service().forget("job")
    with pytest.raises(Refused, match="forgotten"):
        run(job, **LOWER)


@pytest.mark.system
def test_a_quiet_run_audits_what_no_audit_has_covered(job):
    run(job, **LOWER, audit=True)
    assert job.service().status().outcome == "written and audited"


@pytest.mark.system
def test_an_overtaken_run_goes_on_with_the_files_that_came_since(world, monkeypatch):
    world.orders([(1, "DE"), (2, "FR")], [(3, "IT", "it")])
    commit = BatchWriter.commit

    def overtaken(writer, plan):
        monkeypatch.setattr(BatchWriter, "commit", commit)
        world.delete(2, key="order_id")
        world.append([order(2, "ES")])
        commit(writer, plan)

    monkeypatch.setattr(BatchWriter, "commit", overtaken)
    run(world, **LOWER)
    assert (world.column("channel"), require_current(world.work).receipt.rows_not_read) == (["de", "es", "it"], 2)


def test_a_key_that_a_covered_row_has_too_is_known_to_be_shared(job):
    job.append([order(9, "ES"), order(2, "PT")])
    run(job, **LOWER)
    prepared = require_current(job.work)
    assert (prepared.receipt.duplicate_ids, [list(from_text(f.sharing)) for f in originals_of(prepared)]) == (1, [[1]])


@pytest.mark.system
def test_an_undo_does_not_take_identifier_fields_to_be_unique(world):
    fields = [NestedField(n, name, StringType()) for n, name in enumerate(("country", "channel"), 2)]
    world.orders(schema=Schema(NestedField(1, "order_id", LongType(), True), *fields, identifier_field_ids=[1]))
    world.append([order(1, "DE", "de")])
    run(world, **LOWER)
    world.append([order(1, "De"), order(2, "FR")])
    run(world, **LOWER)
    world.delete("De", key="country")
    world.compact()
    world.expire()
    world.service().undo(UndoOptions(fill="job", skip_changed=True))
    assert world.column("channel") == ["de", None]


@pytest.mark.system
def test_results_of_a_module_that_was_edited_after_its_import_are_not_covered(world, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    flags = LOWER | {"set": None, "call": "channel = edited:tag"}
    world.orders([(1, "DE")])
    for suffix in ("old", "new"):
        Path("edited.py").write_text(f"END = {suffix!r}\ndef tag(country): return country + END")
        run(world, **flags)
    del sys.modules["edited"]
    run(world, **flags)
    is_quiet = world.service().if_quiet(*request_and(RunOptions, flags)) is not None
    del sys.modules["edited"]
    assert (world.column("channel"), is_quiet) == (["DEnew"], True)


def tagged(country, *rest, **named):
    return country + named.get("end", "")


@pytest.mark.system
def test_a_bound_argument_is_not_taken_for_the_plain_function(world):
    world.orders([(1, "DE")])
    for called in (tagged, partial(tagged, end="!")):
        options = {"overwrite": "channel", "name": "job", "workdir": world.work.root}
        fill_assets.backfill(world.table, set={"channel": called}, **options)
    assert world.column("channel") == ["DE!"]


@pytest.mark.system
def test_a_query_that_reads_the_nulls_it_fills_is_refused_once_rows_have_come(world):
    world.orders([(1, "DE"), (2, "FR")])
    query = f"SELECT order_id, min(country) OVER () AS channel FROM {'.'.join(world.table.name())}"
    flags = {"query": f"{query} WHERE channel IS NULL", "key": "order_id", "name": "job"}
    run(world, **flags)
    world.compact(as_replace=True)
    assert run(world, **flags).outcome == "written"
    world.append([order(3, "IT")])
    for place in (world, world.elsewhere(with_fill=False)):
        with pytest.raises(Refused, match="Leave channel out"):
            run(place, **flags)
    run(world, **flags | {"query": query, "name": "other"})
    assert world.column("channel") == ["DE"] * 3


@pytest.mark.system
def test_so_is_an_expression_that_reads_what_another_fills(world):
    flags = NULLS | {"set": ["channel = lower(country)", "note = channel || '!'"], "name": "job"}
    run(world.orders([(1, "DE")]), **flags)
    world.append([order(2, "FR")])
    with pytest.raises(Refused, match="Fill channel by itself first"):
        run(world, **flags)


def from_outside(country):
    return Path("answer").read_text()


@pytest.mark.system
def test_results_stay_discarded_when_that_run_does_not_finish(world):
    flags = LOWER | {"set": None, "call": f"channel = {__name__}:from_outside"}
    Path("answer").write_text("old")
    run(world.orders([(1, "DE")]), **flags)
    Path("answer").unlink()
    with pytest.raises(FillError, match="FileNotFoundError"):
        run(world, **flags, results="discard")
    Path("answer").write_text("new")
    run(world, **flags)
    assert world.column("channel") == ["new"]


def test_of_the_files_with_no_null_only_one_is_opened_to_sample_drift(world, opened):
    full = files(world.orders([(1, "DE", "de")], [(2, "FR", "fr")], [(3, "IT", "it")]))
    world.append([order(4, "ES")])
    counts = run(world, **NULLS).counts
    assert (len(opened & full), counts["catalog_rows"], counts["held_compared_by_column"]) == (1, 4, {"channel": 1})
    assert world.column("channel") == ["de", "fr", "it", "es"]


@pytest.mark.system
def test_the_command_ends_quietly_without_dagster(job):
    flags = [part for name, value in LOWER.items() for part in (f"--{name}", value)]
    program = "import sys; from fill_assets.cli.main import main; sys.exit(main() or 'dagster' in sys.modules)"
    command = [sys.executable, "-c", program, "run", "--workdir", job.work.root, "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["outcome"]) == (0, "nothing to fill"), done.stderr
