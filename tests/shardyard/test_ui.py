"""The UI as a person uses it: the real command, the real daemon and real Chromium."""

import json
import os
import re
import shutil
import signal
import socket
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import free_port, wait_for, write_classes

PATIENCE = 90_000


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
        page = browser.new_page(viewport={"width": 1500, "height": 900})
        page.set_default_timeout(PATIENCE)
        expect.set_options(timeout=PATIENCE)
        yield page
        browser.close()


def ask(url, query):
    body = json.dumps({"query": query}).encode()
    request = urllib.request.Request(f"{url}/graphql", body, {"Content-Type": "application/json"})
    with suppress(OSError), urllib.request.urlopen(request, timeout=60) as reply:
        return json.load(reply)["data"]


def partitions(url):
    """Each dataset's partition keys, once the sensors have given some to all."""
    nodes = (ask(url, "{assetNodes {assetKey {path} partitionKeys}}") or {}).get("assetNodes", [])
    found = {
        n["assetKey"]["path"][0]: n["partitionKeys"]
        for n in nodes
        if "raw" in n["assetKey"]["path"]
    }
    return found if all(found.values()) else None


def processes_of(project):
    """Every live process that was started with this project's Dagster home."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("DAGSTER_HOME", "").startswith(str(project.root)):
                found.append(process)
    return found


def node(page, asset):
    return page.locator("foreignObject").filter(has_text=re.compile(f"^{asset}"))


@pytest.mark.waits
def test_clicking_materialize_builds_and_a_broken_image_blocks(project, page, tmp_path):
    for name in ("good", "bad", "typed"):
        write_classes(project.data / name, each=5)
    broken = project.data / "bad/dog/004.jpg"
    broken.write_bytes(broken.read_bytes()[:700])
    shutil.make_archive(project.data / "packed", "gztar", project.data / "good")
    entry = {"recipe": "images", "params": {"max_count": 4}, "engine": {"kind": "inline"}}
    project.write_catalog(
        **{name: entry | {"source": f"data/{name}"} for name in ("good", "bad", "typed")},
        packed=entry | {"source": "data/packed.tar.gz"},
    )
    assert project.run("build", "typed").status == 0
    pictures = Path(os.environ.get("SHARDYARD_TEST_PICTURES", tmp_path))
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    groups = f"{url}/locations/shardyard/asset-groups"
    ui = project.spawn("ui", "--port", port)
    try:
        assert "Starting" in ui.stdout.readline()
        assert url in ui.stdout.readline()
        keys = wait_for(lambda: partitions(url))
        assert keys["packed"] == ["pending"]
        listening = [
            c for p in processes_of(project) for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

        for name in ("good", "bad", "packed"):
            page.goto(f"{groups}/{name}")
            page.get_by_role("button", name="Materialize all").click()
            page.get_by_role("button", name="All", exact=True).click()
            # With one partition the UI launches a plain run.
            launch = "Launch 1 run" if name == "packed" else "Launch backfill"
            page.get_by_role("button", name=launch).click()
            expect(page.get_by_role("dialog")).to_have_count(0)
        page.goto(f"{url}/runs")
        expect(page.get_by_text("build_typed").first).to_be_visible()
        page.goto("about:blank")  # an open page keeps the server busy
        for name in ("good", "packed"):  # the daemon looks at backfills every 30 s
            wait_for((project.store / f"datasets/{name}/pointers/recent.json").exists, 300)

        for name in ("good", "typed"):
            page.goto(f"{groups}/{name}")
            for asset, checks in (("raw", 2), ("shards", 3), ("release", 8)):
                expect(node(page, asset)).to_contain_text(f"{checks} / {checks} Passed")
            expect(node(page, "shards")).to_contain_text("100% filled")
            expect(node(page, "release")).to_contain_text("Materialized")
            expect(page.get_by_text("Unsynced")).to_have_count(0)
            page.screenshot(path=pictures / f"{name}.png")
        assert len(project.samples("good")) == 10
        assert project.samples("packed") == project.samples("good")

        page.goto(f"{groups}/bad")
        expect(node(page, "shards")).to_contain_text("(1 failed)")
        expect(node(page, "release")).to_contain_text("Never materialized")
        page.screenshot(path=pictures / "bad.png")
        failed = ask(
            url, "{runsOrError(filter: {statuses: [FAILURE]}) {... on Runs {results {id}}}}"
        )
        [run] = failed["runsOrError"]["results"]
        page.goto(f"{url}/runs/{run['id']}?logs=type%3ASTEP_FAILURE")
        expect(page.get_by_text("dog/004.jpg").first).to_be_visible()
        page.screenshot(path=pictures / "bad-run.png")
        assert project.run("status", "bad", "--json").json["bad"]["version"] is None
        assert len(processes_of(project)) >= 3
    finally:
        os.killpg(ui.pid, signal.SIGINT)  # what Ctrl-C does
        _, err = ui.communicate(timeout=60)
    assert (ui.returncode, err, processes_of(project)) == (0, "", [])


def test_a_taken_port_is_a_wrong_call(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = project.with_pets().run("ui", "--port", taken.getsockname()[1])
    assert result.status == 2
    assert "--port" in result.err
