"""The Dagster UI and the report in Chromium. Screenshots are left in the test's folder."""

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

from fill_assets.app.site import catalog_of
from fill_assets.engine.review.coverage import nulls
from fill_assets.lake.settings import Settings
from fill_assets.lake.workdir import WorkDir
from tests.support.http_server import free_port
from tests.support.manual import UI_COMMAND, in_bash
from tests.support.minio import wait_for

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs a browser: run .ci/run, or `apt-get install chromium`")
PATIENCE_MS = 60_000


@pytest.fixture
def page():
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    offline.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=offline)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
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
def ended(instance, job):
    [run] = instance.get_runs(dg.RunsFilter(job_name=job))
    assert run.is_finished
    return run.status.value


def launchpad(page, ui, job, config=None):
    page.goto(f"{ui}/locations/sensors.definitions/jobs/{job}/playground")
    expect(page.locator(".CodeMirror")).to_contain_text("resources")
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


def test_two_launches_fill_the_sandbox_and_an_undo_is_reflected(work, ui, page):
    catalog = catalog_of(Settings(work.root))
    empty = nulls(catalog.load(), ["subtype"])["subtype"]
    with dg.DagsterInstance.from_config(str(work.dagster_home)) as instance:
        launchpad(page, ui, "prepare_for_review").click()
        assert ended(instance, "prepare_for_review") == "SUCCESS"
        page.goto(f"{ui}/assets/fill?view=partitions&partition=all")
        expect(page.get_by_text("Sample of changes").first).to_be_visible()
        assert overflow(page, "td td") < -20, "a column that decides the review is cut off"

        launch = launchpad(page, ui, "commit_every_batch", "ops: {commit_batches: {config: {writers: 0}}}")
        launch.click()
        expect(page.get_by_role("dialog")).to_contain_text("Give a whole number from 1 up")
        page.get_by_role("button", name="OK").click()
        configure(page, "ops: {commit_batches: {config: {writers: 2}}}")
        launch.click()
        assert ended(instance, "commit_every_batch") == "SUCCESS"
        assert nulls(catalog.load(), ["subtype"])["subtype"] < empty / 10
        page.goto(f"{ui}/assets/batch_commits?view=partitions")
        expect(page.get_by_text("Materialized (1)")).to_be_visible()

        config = f"ops: {{undo_batch: {{config: {{batch: 0, expected_snapshot: '{catalog.load().snapshot_id}'}}}}}}"
        launchpad(page, ui, "undo", config).click()
        assert ended(instance, "undo") == "SUCCESS"
        assert nulls(catalog.load(), ["subtype"])["subtype"] == empty
        page.goto(f"{ui}/assets/batch_commits?view=partitions")
        expect(page.get_by_text("Materialized (0)")).to_be_visible()
        expect(page.get_by_text(re.compile(r"\(undone\)")).first).to_be_visible()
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
