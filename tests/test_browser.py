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

from fill_assets.comments.read.chunks import plan_files
from fill_assets.comments.review import status
from resources.workdir import WorkDir
from tests.support.http_server import free_port
from tests.support.minio import wait_for
from tests.support.readme import UI_COMMAND, in_bash

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs a browser: run .ci/run, or `apt-get install chromium`")
PATIENCE_MS = 60_000


@pytest.fixture
def page():
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    offline.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=offline)
        page = browser.new_page(viewport={"width": 1500, "height": 900})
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


@retry(stop=stop_after_delay(PATIENCE_MS / 1000), wait=wait_fixed(0.5), reraise=True)
def ended(instance, count):
    runs = [run.status.value for run in instance.get_runs() if run.is_finished]
    assert len(runs) == count
    return runs


def test_materializing_in_the_ui_fills_the_sandbox_with_every_check_shown(work, ui, page, cli):
    steps = {
        "manifest_chunks": ("s3", ["planned_once"]),
        "read_parts": (None, ["keys_accounted"]),
        "staged_reads": ("all", ["digest", "agrees_with_parts", "no_private_column"]),
        "fill": ("all", ["digest", "counts_add_up", "snapshot_usable"]),
        "batch_commits": (None, ["snapshot", "count", "digest", "audit"]),
    }
    with dg.DagsterInstance.from_config(str(work.dagster_home)) as instance:
        for done, (asset, (partition, checks)) in enumerate(steps.items(), 1):
            page.goto(f"{ui}/assets/{asset}")
            page.get_by_role("button", name="Materialize").first.click()
            dialog = page.get_by_role("dialog")
            if asset == "fill":  # Dagster asks, since one prepare makes four assets.
                dialog.get_by_role("button", name="Confirm").click()
            if partition:
                dialog.get_by_text("Select a partition or create one").click()
                page.get_by_role("menu").get_by_text(partition, exact=True).first.click()
            else:
                dialog.get_by_role("button", name="All", exact=True).click()
            dialog.get_by_role("button", name=re.compile("^Launch")).click()
            assert ended(instance, done) == ["SUCCESS"] * done

            page.goto(f"{ui}/assets/{asset}?view=checks")
            for check in checks:
                expect(page.get_by_text(check, exact=True).first).to_be_visible()
            expect(page.get_by_text(re.compile("Passed|Succeeded")).first).to_be_visible()
            page.screenshot(path=f"{asset}-checks.png")
    assert status(work).next is None

    page.goto(f"{ui}/assets/fill?view=partitions&partition=all")
    expect(page.get_by_text("Sample of changes").first).to_be_visible()
    page.screenshot(path="fill-metadata.png")

    assert cli("report", "--workdir", work.root)[0] == 0
    shutil.copy(plan_files(work)[0], work.plans / f"{'0' * 16}-s3.parquet")
    assert cli("plan", "--workdir", work.root)[0] == 1
    page.goto(f"{ui}/assets/manifest_chunks?view=checks")
    expect(page.get_by_text("Failed").first).to_be_visible()
    expect(page.get_by_text("Remove the plan files").first).to_be_visible()
    page.screenshot(path="failed-check.png")

    page.goto((work.root / "report.html").as_uri())
    expect(page.get_by_role("heading", name="By agency")).to_be_visible()
    gained, held = (
        bar.bounding_box()["width"] for bar in page.locator(".wide tr", has_text="subtype").locator("i").all()
    )
    assert gained > 3 * held > 0
    page.screenshot(path="report.png", full_page=True)
