"""Hive and Glue, and the catalogs that are refused."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import pytest
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.dynamodb import DynamoDbCatalog
from pyiceberg.catalog.sql import SqlCatalog

from fill_assets import backfill
from fill_assets.errors import Refused, Unfinished
from fill_assets.examples.comments.sandbox import SCHEMA
from fill_assets.iceberg.catalog import Catalog
from tests.support.http_server import HANG_UP
from tests.support.metastores import Glue, Hive, glue_error
from tests.support.rest_catalog import TOKEN

BOTOS_TRIES = 11


@pytest.fixture
def hive(configured, tmp_path):
    with Hive(str(tmp_path / "warehouse")) as server:
        yield server, configured(server.properties)


@pytest.fixture
def glue(configured, tmp_path):
    with Glue(str(tmp_path / "warehouse")) as server:
        yield server, configured(server.properties)


def test_threads_take_turns_on_hives_one_connection(hive):
    server, world = hive
    world.ready(files=3)
    both, met = threading.Barrier(2), []

    def wait_for_another():
        with suppress(threading.BrokenBarrierError):
            met.append(both.wait(0.2))

    server.on_get = wait_for_another
    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(world.catalog.load) for _ in range(2)]
    assert (met, [load.result().row_count for load in loads]) == ([], [6, 6])
    world.write()
    assert world.column("channel") == ["web"] * 6
    world.undo(2)
    assert world.column("channel").count(None) == 2


def test_hive_hanging_up_on_a_commit_is_no_fault_of_this_machine(hive):
    server, world = hive
    world.ready()
    server.hang_up_after_commit, answers, commit = True, [], Catalog.commit
    with patch.object(
        Catalog, "commit", lambda *given, **named: answers.append(commit(*given, **named)) or answers[-1]
    ):
        world.write()
    assert [answer.kind.name for answer in answers] == ["UNSURE"]
    assert (world.states(), world.column("channel")) == (["verified"], ["web"] * 2)


def test_rights_to_one_glue_table_are_enough_even_for_the_archive(glue):
    server, world = glue
    server.only = "comments"
    world.standard(files=1).prepare()
    world.write()
    assert world.rows() == world.after()


def test_a_commit_that_glue_denies_cannot_land(glue):
    server, world = glue
    world.ready()
    server.on_updates = [lambda apply: glue_error("AccessDeniedException")]
    with pytest.raises(Refused, match=r"AccessDenied.*read-only"):
        world.write()
    assert world.states() == ["built"]
    world.write()
    assert world.column("channel") == ["web"] * 2


@pytest.mark.parametrize(
    "answers",
    [
        [glue_error("ThrottlingException")] * BOTOS_TRIES,
        [glue_error("InternalServiceException", 500)] * BOTOS_TRIES,
        [glue_error("OperationTimeoutException")],
        [HANG_UP] * BOTOS_TRIES,
    ],
    ids=["throttled", "internal", "timed-out", "unanswered"],
)
def test_a_commit_is_sent_again_after_glues_passing_errors(glue, answers):
    server, world = glue
    world.ready()
    server.on_updates = [lambda apply, answer=answer: answer for answer in answers]
    with patch.object(time, "sleep"):
        world.write()
    assert (len(world.commits()), world.column("channel")) == (1, ["web"] * 2)


def test_glues_denial_of_a_request_that_boto_had_sent_before_leaves_it_pending(glue):
    server, world = glue
    world.ready()
    os.environ["FILL_RETRIES"] = "0"
    server.on_updates = [lambda apply: HANG_UP, lambda apply: glue_error("AccessDeniedException")]
    with patch.object(time, "sleep"), pytest.raises(Unfinished, match="may yet land"):
        world.write()
    assert world.states() == ["pending"]


def test_a_catalog_that_pyiceberg_cannot_commit_to_is_refused_before_the_build(configured, sqlite):
    world = configured(sqlite).ready()
    stored = world.stored()
    with patch.object(SqlCatalog, "commit_table", DynamoDbCatalog.commit_table):
        for step in (world.write, lambda: world.prepare(set="note = 'n'")):
            with pytest.raises(Refused, match="cannot commit through"):
                step()
    assert (world.states(), world.stored()) == ([], stored)


def test_a_rest_catalog_that_only_reads_is_refused_before_the_build(rest):
    rest.front.config["endpoints"] = ["GET /v1/{prefix}/namespaces/{namespace}/tables/{table}"]
    with pytest.raises(Refused, match="no way to commit"):
        rest.orders([(1,)]).prepare(set="note = 'n'")


@pytest.mark.parametrize("other", ["default_native.{}", "default.etl_receipts"])
def test_the_etls_tables_stop_a_fill_through_r2(rest, other):
    rest.owner.create_namespace("default_native")
    rest.orders([(1,)]).prepare(set="note = 'n'")
    rest.owner.create_table(name := other.format("orders"), SCHEMA)
    for step in (rest.write, lambda: rest.prepare(set="note = 'n'")):
        with pytest.raises(Refused, match=name):
            step()


def test_elsewhere_they_stop_only_a_fill_from_the_archive(world, cli):
    world.standard(files=1).owner.create_namespace("default_native")
    for name in ("default_native.comments", "default.etl_receipts"):
        world.owner.create_table(name, SCHEMA)
    with pytest.raises(Refused, match=r"twin default_native\.comments"):
        world.prepare()
    assert "twin default_native.comments" in cli("doctor", "--workdir", world.work.root)[1]
    world.prepare(set="category = 'c'")
    world.write()
    assert set(world.column("category")) == {"c"}


@pytest.fixture
def stall(rest):
    """Once called, the catalog answers nothing for longer than the timeout."""
    over, answer = threading.Event(), rest.front.answer

    def begin():
        os.environ |= {"FILL_HTTP_TIMEOUT": "0.05", "FILL_RETRIES": "0"}
        rest.front.answer = lambda request: (over.wait(2), answer(request))[1]

    yield begin
    over.set()


def test_a_signed_catalog_has_the_timeout(rest, stall):
    keys = {"client.access-key-id": "a-dummy-key", "client.secret-access-key": "a-dummy-secret"}
    signing = keys | {"uri": rest.front.url, "rest.sigv4-enabled": "true", "rest.signing-region": "us-east-1"}
    rest.orders([(1,)]).front.admits = lambda request: request.token.startswith("AWS4-HMAC-SHA256")
    with patch.object(Catalog, "configuration", lambda self: ("signed", signing)):
        catalog = Catalog(rest.name, "signed")
        assert catalog.load().row_count == 1
        stall()
        with pytest.raises(Unfinished, match="timed out"):
            catalog.load()


def test_backfill_has_the_timeout_and_leaves_the_programs_client_alone(rest, stall):
    theirs = load_catalog("theirs", uri=rest.front.url, token=TOKEN)
    table, adapters = theirs.load_table(rest.orders([(1,)]).name), dict(theirs._session.adapters)
    stall()
    with pytest.raises(Unfinished, match="timed out"):
        backfill(table, set={"note": "'n'"}, dry_run=True)
    assert theirs._session.adapters == adapters
