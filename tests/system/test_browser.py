"""The Dagster UI and the report in Chromium. Screenshots are left in the test's folder."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from tenacity import retry, stop_after_delay, wait_fixed

from fill_assets.engine.report.coverage import nulls
from fill_assets.plugin import catalog_of
from fill_assets.settings import Settings
from fill_assets.state.workdir import WorkDir
from tests.support import shown
from tests.support.http_server import free_port
from tests.support.manual import UI_COMMAND, in_bash
from tests.support.minio import wait_for

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs a browser: run .ci/run, or `apt-get install chromium`")
PATIENCE_MS = 60_000
CHECKS = {
    "fill": ["digest", "counts_add_up", "no_drift", "snapshot_usable", "fillable", "current"],
    "batch_commits": ["snapshot", "count", "digest", "audit", "current"],
}


@pytest.fixture
def page():
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    offline.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=offline)
        page = browser.new_page(viewport={"width": 1280, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield page
        browser.close()


@pytest.fixture
def work(tmp_path, cli):
    assert cli("sandbox", "--workdir", "work/demo", "--comments", 600)[0] == 0
    return WorkDir(tmp_path / "work" / "demo")


@pytest.fixture
def ui(work):
    port = free_port()
    server = subprocess.Popen(in_bash(f"{UI_COMMAND} --port {port}"), start_new_session=True)
    try:
        wait_for(f"http://127.0.0.1:{port}/server_info")
        yield f"http://127.0.0.1:{port}"
    finally:
        children = psutil.Process(server.pid).children(recursive=True)
        for pid in (server.pid, *(child.pid for child in children)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        server.wait()


@retry(stop=stop_after_delay(PATIENCE_MS / 1000), wait=wait_fixed(0.25), reraise=True)
def ended(instance, run_id):
    run = instance.get_run_by_id(run_id)
    assert run.is_finished
    return run.status.value


def launchpad(page, ui, job, config=None):
    page.goto(f"{ui}/locations/sensors.definitions/jobs/{job}/playground")
    expect(page.locator(".CodeMirror")).to_contain_text(re.compile("resources|ops"))
    if config:
        configure(page, config)
    return page.get_by_role("button", name="Launch Run")


def configure(page, config):
    page.locator(".CodeMirror").click()
    page.keyboard.press("Control+A")
    page.keyboard.insert_text(config)


def overflow(page, selector):
    """The pixels by which any of these elements reaches past the window."""
    return page.locator(selector).evaluate_all(
        "all => Math.max(...all.map(each => each.getBoundingClientRect().right)) - window.innerWidth"
    )


def clipped(page, selector):
    """How many of these elements reach past an ancestor that hides or scrolls what overflows it."""
    return page.locator(selector).evaluate_all(
        """all => all.filter(each => {
            const right = each.getBoundingClientRect().right;
            for (let box = each.parentElement; box; box = box.parentElement)
                if (getComputedStyle(box).overflowX != 'visible' && right > box.getBoundingClientRect().right + 1)
                    return true;
        }).length"""
    )


def launched(page, instance, button):
    """Press the button, and return the status with which its run ends."""
    button.click()
    page.wait_for_url(re.compile(r"/runs/[\w-]{36}"))
    run_id = re.search(r"/runs/([\w-]{36})", page.url)[1]
    page.goto("about:blank")  # Drawing the run's progress would take a core from it.
    return ended(instance, run_id)


def not_passed(instance):
    """For each scope, and for each batch by its fill's name, the checks that have no result or did not pass."""
    found = {}
    for asset, partitions in (("fill", "scopes"), ("batch_commits", "batches")):
        for key in instance.get_dynamic_partitions(partitions):
            if checks := shown.checks(instance, asset, key):
                name = key.partition(" · ")[0]
                found[name] = {check: checks.get(check) for check in CHECKS[asset] if checks.get(check) is not True}
    return found


def expect_checks(page, ui, failed=()):
    """The list on each asset's page of checks."""
    for asset, names in CHECKS.items():
        page.goto(f"{ui}/assets/{asset}?view=checks")
        for name in names:
            result = "Failed" if (asset, name) in failed else "Succeeded"
            expect(page.get_by_title(name, exact=True).first.locator("..")).to_contain_text(result)


def expect_a_whole_sample(page, ui):
    for view in ("overview", "partitions&partition=all"):
        page.goto(f"{ui}/assets/fill?view={view}")
        expect(page.get_by_text("Sample of changes").first).to_be_visible()
        assert clipped(page, "td td") == 0, f"a column that decides the review is cut off in {view}"
        assert overflow(page, "td td") < -20


def test_every_check_is_true_after_a_pilot_a_full_fill_a_second_fill_and_an_undo(work, ui, page):
    def launch(job, op, **config):
        return launched(page, instance, launchpad(page, ui, job, json.dumps({"ops": {op: {"config": config}}})))

    def empty(column):
        return nulls(catalog_of(Settings(work.root), {}).load(), [column])[column]

    at_first, other = empty("subtype"), "original_document_id"
    with dg.DagsterInstance.from_config(str(work.dagster_home)) as instance:
        assert launch("prepare_and_commit", "fill_table", name="pilot", where="agency_code=FDA") == "SUCCESS"
        assert at_first / 2 < empty("subtype") < at_first
        sound = {"agency_code=FDA": {}, "pilot": {}}
        assert not_passed(instance) == sound
        expect_checks(page, ui)

        assert launch("prepare_for_review", "prepare_fill", name="full") == "SUCCESS"
        expect_a_whole_sample(page, ui)
        assert launch("commit_every_batch", "commit_batches", max_batches=0) == "FAILURE"
        assert launch("commit_every_batch", "commit_batches") == "SUCCESS"
        assert empty("subtype") < at_first / 10
        sound |= {"all": {}, "full": {}}
        assert not_passed(instance) == sound
        expect_checks(page, ui)

        email = f"{other} = 'firstname.lastname.' || agency_code || '@subdivision.example.org'"
        assert launch("prepare_and_commit", "fill_table", name="second", set=email) == "SUCCESS"
        assert (empty(other), not_passed(instance)) == (0, sound | {"second": {}})
        expect_checks(page, ui)
        expect_a_whole_sample(page, ui)

        button = launchpad(page, ui, "undo")
        expect(page.get_by_text("No missing config")).to_be_visible()
        configure(page, "ops: {undo_batch: {config: {fill: second}}}")
        assert launched(page, instance, button) == "SUCCESS"
        assert (empty(other), empty("subtype") < at_first / 10) == (600, True)
        assert not_passed(instance) == sound | {"all": {"current": False}}
        expect_checks(page, ui, failed=[("fill", "current")])
        page.goto(f"{ui}/assets/batch_commits?view=partitions")
        expect(page.get_by_text("Materialized (2)")).to_be_visible()
        expect(page.get_by_text("Missing (0)")).to_be_visible()
        page.get_by_text(re.compile("^pilot · ")).first.click()
        expect(page.get_by_text("rows changed").first).to_be_visible()
        page.screenshot(path="undone.png")


def test_the_report_fits_a_phone_and_a_laptop(world, cli, page):
    world.standard().prepare()
    assert cli("report", "--workdir", world.work.root)[0] == 0
    page.goto((world.work.root / "report.html").as_uri())
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        assert overflow(page, "p, td, th") <= 0
        page.screenshot(path=f"report-{width}.png", full_page=True)
    gained, held = (
        bar.bounding_box()["width"] for bar in page.locator(".wide tr", has_text="subtype").locator("i").all()
    )
    assert (gained > 500, held) == (True, 0)
