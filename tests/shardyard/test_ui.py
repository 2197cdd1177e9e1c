"""The UI as a person uses it: the real command, the real daemon and real Chromium.

The tests share one server, and each has datasets of its own. Pictures of the pages are kept in
SHARDYARD_TEST_PICTURES, if it is set.
"""

import os
import re
import shutil
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest
import yaml
from playwright.sync_api import expect

from shardyard_assets.recipes.boundaries import shard_id
from tests.helpers import Project, write_classes, write_image
from tests.instances import new_instance
from tests.servers.dagster_ui import REPOSITORY, browser_page, running_ui, until

pytestmark = [
    pytest.mark.waits,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:coroutine"),  # Dagster's, under Playwright's event loop
]

NEVER = "0 3 29 2 *"
LEAP_DAY = datetime(2028, 2, 29, 3, tzinfo=UTC).timestamp()
BUILT = {
    "edited": {},
    "split": {},
    "rolled": {"verify": NEVER},
    "bad": {"schedule": NEVER},
    "timed": {"schedule": NEVER},
    "web": {"auto": True},
}
DERIVED = {
    "hashes": {"recipe": "features", "from": "web", "params": {"model": "phash"}},
    "clean": {
        "recipe": "view",
        "from": "web",
        "params": {"join": {"hashes": "hashes"}, "dedupe": {"by": "hashes.phash"}},
    },
}


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ui"))
    for name in BUILT:
        write_classes(project.data / name, each=3)
    shutil.make_archive(project.data / "packed", "gztar", project.data / "split")
    images = {"recipe": "images", "params": {"max_count": 4}}
    entries = {name: images | {"source": f"data/{name}"} | keys for name, keys in BUILT.items()}
    entries |= {name: entry | {"auto": True} for name, entry in DERIVED.items()}
    entries["packed"] = images | {"source": "data/packed.tar.gz"}
    project.write_catalog(**{n: e | {"engine": {"kind": "inline"}} for n, e in entries.items()})
    with new_instance(project, tmp_path_factory):
        assert project.run("build", *BUILT).status == 0
    # A busy machine would leave a plan to a later tick.
    with running_ui(project, tmp_path_factory, {"DAGSTER_GRPC_TIMEOUT_SECONDS": "400"}) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with browser_page() as page:
        yield page


@pytest.fixture
def page(browser):
    yield browser
    browser.goto("about:blank")  # an open page keeps the server busy


def picture(page, name):
    if folder := os.environ.get("SHARDYARD_TEST_PICTURES"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def lineage(ui, page, name):
    page.goto(f"{ui.url}/locations/shardyard/asset-groups/{name}")


def node(page, asset):
    return page.locator("foreignObject").filter(
        has_text=re.compile(rf"^(Unsynced \(\d+\))?{asset}")
    )


def preview(ui, kind, name, argument):
    """Evaluate a sensor or a schedule at once, as its Preview button does. Returns its reason."""
    query = f"""mutation($id: {kind.title()}Selector!) {{it: {kind}DryRun(selectorData: $id,
    {argument}) {{... on DryRunInstigationTick {{evaluationResult {{skipReason}}}}}}}}"""
    found = ui.graphql(query, id=REPOSITORY | {f"{kind}Name": name})
    return found["it"]["evaluationResult"]["skipReason"]


def tick(ui, name):
    until(lambda: "being built" not in preview(ui, "sensor", f"discover_{name}", "cursor: null"))


def stop_sensor(ui, name):
    query = "query($id: SensorSelector!) {sensorOrError(sensorSelector: $id) {... on Sensor {id}}}"
    found = ui.graphql(query, id=REPOSITORY | {"sensorName": f"discover_{name}"})["sensorOrError"]
    ui.graphql("mutation($id: String!) {stopSensor(id: $id) {__typename}}", id=found["id"])


def keys_of(ui, name):
    return ui.asset(f"{name}/shards", "partitionKeys")["partitionKeys"]


def unsynced(ui, name):
    """The partitions that are stale or missing, and "release" if that is."""
    shards = ui.asset(f"{name}/shards", "partitionKeys staleStatusByPartition")
    states = dict(zip(shards["partitionKeys"], shards["staleStatusByPartition"], strict=True))
    states["release"] = ui.asset(f"{name}/release", "staleStatus")["staleStatus"]
    return {key for key, state in states.items() if state != "FRESH"}


def shown_version(ui, name):
    return ui.asset(f"{name}/release", "dataVersion")["dataVersion"]


def stale(ui, name):
    return set(ui.project.run("plan", name, "--json").json[name]["stale"])


def runs_of(ui, name):
    """The dataset's runs, the newest first."""
    query = "{runsOrError {... on Runs {results {id status jobName tags {key value}}}}}"
    runs = ui.graphql(query)["runsOrError"]["results"]
    for run in runs:
        run["tags"] = {tag["key"]: tag["value"] for tag in run["tags"]}
    return [run for run in runs if name in run["tags"].get("shardyard/datasets", "").split(",")]


def backfill_outcome(ui, name):
    query = """{partitionBackfillsOrError {... on PartitionBackfills
    {results {status assetSelection {path}}}}}"""
    found = ui.graphql(query)["partitionBackfillsOrError"]["results"]
    states = [each["status"] for each in found if each["assetSelection"][0]["path"][0] == name]
    return states and states[0] != "REQUESTED" and states[0]


def materialise_all(ui, page, name, before_launch=lambda: None):
    lineage(ui, page, name)
    page.get_by_role("button", name="Materialize all").click()
    page.get_by_role("button", name="All", exact=True).click()
    before_launch()
    page.get_by_role("button", name=re.compile("^Launch (backfill|1 run)")).click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.goto("about:blank")


def expect_all_green(ui, page, name):
    lineage(ui, page, name)
    for asset, checks in (("raw", 2), ("shards", 3), ("release", 8)):
        expect(node(page, asset)).to_contain_text(f"{checks} / {checks} Passed")
    expect(node(page, "shards")).to_contain_text("100% filled")
    expect(node(page, "release")).to_contain_text("Materialized")
    assert unsynced(ui, name) == set()
    picture(page, f"{name}-green")


def edit_catalog(ui, name, **keys):
    catalog = yaml.safe_load(ui.project.catalog.read_text())
    catalog["datasets"][name] |= keys
    (draft := ui.project.root / "draft.yaml").write_text(yaml.safe_dump(catalog, sort_keys=False))
    draft.replace(ui.project.catalog)


def test_it_listens_on_this_machine_alone(ui):
    listening = []
    for process in ui.processes():
        with suppress(psutil.NoSuchProcess):  # the daemon's runs come and go
            listening += [c for c in process.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_changed_files_are_unsynced_and_materialize_unsynced_builds_just_those(ui, page):
    project, folder = ui.project, ui.project.data / "edited"
    for number in range(10):
        write_image(folder / f"dog/1{number}.jpg")
    until(lambda: unsynced(ui, "edited") == {*stale(ui, "edited"), "release"})  # the daemon's tick
    assert project.run("build", "edited").status == 0
    assert unsynced(ui, "edited") == set()

    write_image(folder / "cat/001.jpg", seed=1)
    known = keys_of(ui, "edited")
    later = next(n for n in range(19, 9, -1) if shard_id("train", f"dog/{n}") not in known)
    (folder / f"dog/{later}.jpg").unlink()  # not the first of its shard, which keeps its key
    changed = stale(ui, "edited")
    tick(ui, "edited")
    assert unsynced(ui, "edited") == {*changed, "release"}
    assert 2 <= len(changed) < len(known)
    page.goto(f"{ui.url}/assets/edited/shards?view=partitions&partition={min(changed)}")
    expect(page.get_by_text("Unsynced").first).to_be_visible()
    picture(page, "edited-partition")
    lineage(ui, page, "edited")
    expect(node(page, "release")).to_contain_text("Unsynced")
    picture(page, "edited-unsynced")
    page.get_by_role("button", name="Materialize all").locator("xpath=following::button[1]").click()
    page.get_by_text("Materialize unsynced").click()
    page.get_by_role("button", name="Materialize 1 assets").click()
    run = until(lambda: runs_of(ui, "edited")[2:] and runs_of(ui, "edited")[0])
    page.goto("about:blank")
    assert ui.outcome(run["id"]) == "SUCCESS"
    events = ui.asset("edited/shards", "assetMaterializations(limit: 99) {runId partition}")
    made = [each for each in events["assetMaterializations"] if each["runId"] == run["id"]]
    assert {each["partition"] for each in made} == changed
    assert len(project.samples("edited")) == 15
    expect_all_green(ui, page, "edited")


def test_a_backfill_publishes_although_the_shards_have_changed_since_the_last_tick(ui, page):
    project = ui.project
    stop_sensor(ui, "split")
    chosen = set(keys_of(ui, "split"))

    def add_files():
        write_image(project.data / "split/cat/0.jpg")  # sorts first
        for number in range(5):
            write_image(project.data / f"split/dog/1{number}.jpg")

    materialise_all(ui, page, "split", add_files)
    assert until(lambda: backfill_outcome(ui, "split")) == "COMPLETED_SUCCESS"
    ids = {shard.id for shard in project.release("split").split("train").shards}
    assert chosen - ids
    assert len(ids) > len(chosen)
    assert len(project.samples("split")) == 12
    assert {run["status"] for run in runs_of(ui, "split")} == {"SUCCESS"}
    tick(ui, "split")
    assert set(keys_of(ui, "split")) == ids
    expect_all_green(ui, page, "split")


def test_an_archive_is_built_through_its_pending_partition(ui, page):
    assert until(lambda: keys_of(ui, "packed")) == ["pending"]
    materialise_all(ui, page, "packed")
    [run] = until(lambda: runs_of(ui, "packed"))
    assert ui.outcome(run["id"]) == "SUCCESS"
    assert len(ui.project.samples("packed")) == 6
    query = """query($id: ID!) {logsForRun(runId: $id)
    {... on EventConnection {events {... on MessageEvent {message}}}}}"""
    log = str(ui.graphql(query, id=run["id"]))
    assert "Finished execution of run" in log
    assert "did not yield" not in log


def test_a_changed_parameter_a_rollback_and_damage_are_shown_as_they_are(ui, page):
    project = ui.project
    stop_sensor(ui, "rolled")
    first = project.release("rolled").ref
    edit_catalog(ui, "rolled", params={"max_count": 4, "image_format": "raw"})
    assert project.run("build", "rolled").status == 0
    withdrawn = project.release("rolled").ref
    assert (f"rolled@{shown_version(ui, 'rolled')}", unsynced(ui, "rolled")) == (withdrawn, set())

    assert project.run("rollback", "rolled").status == 0
    page.goto(f"{ui.url}/assets/rolled/release")
    code = page.locator("pre").filter(has_text="shardyard_loaders")
    expect(code).to_contain_text(first)
    assert withdrawn != first
    code.scroll_into_view_if_needed()
    picture(page, "rolled-release")
    text = code.locator("code").bounding_box()
    pane = code.locator("xpath=ancestor::table[1]/..").bounding_box()
    assert text["x"] + text["width"] <= pane["x"] + pane["width"]
    page.goto("about:blank")

    assert project.run("tag", withdrawn, "latest").status == 0
    assert f"rolled@{shown_version(ui, 'rolled')}" == withdrawn
    shard = project.release("rolled").split("train").shards[0]
    project.release("rolled").dataset.shard_path(shard, max(shard.files)).write_bytes(b"damaged")
    assert ui.outcome(ui.launch("verify_rolled")) == "FAILURE"
    fields = """assetChecksOrError {... on AssetChecks {checks {name blocking partitionStatuses
    {... on AssetCheckDefaultPartitionStatuses {failedPartitions}}}}}"""
    checks = ui.asset("rolled/shards", fields)["assetChecksOrError"]["checks"]
    assert all(check["blocking"] for check in checks)
    failed = {c["name"]: (c["partitionStatuses"] or {}).get("failedPartitions") for c in checks}
    assert failed == {"schema": None, "reads_back": [shard.id], "samples_accepted": []}
    lineage(ui, page, "rolled")
    expect(node(page, "release")).to_contain_text("7 / 8 Passed")
    expect(node(page, "shards")).to_contain_text("2 / 3 Passed")
    picture(page, "rolled-damaged")
    page.goto("about:blank")
    assert project.run("build", "rolled").status == 0
    expect_all_green(ui, page, "rolled")


def test_a_bad_image_fails_materialize_all_and_status_names_it(ui, page):
    broken = ui.project.data / "bad/dog/001.jpg"
    broken.write_bytes(broken.read_bytes()[:700])
    released = shown_version(ui, "bad")
    materialise_all(ui, page, "bad")
    run = until(lambda: runs_of(ui, "bad")[1:] and runs_of(ui, "bad")[0])
    assert ui.outcome(run["id"]) == "FAILURE"
    _, failure = ui.project.run("status", "bad").out.split("published nothing")
    assert "failed: rejects_within_budget" in failure
    assert "dog/001.jpg" in failure
    assert shown_version(ui, "bad") == released
    lineage(ui, page, "bad")
    expect(node(page, "shards")).to_contain_text("(1 failed)")
    picture(page, "bad")
    page.goto(f"{ui.url}/runs/{run['id']}?logs=type%3ASTEP_FAILURE")
    expect(page.get_by_text("dog/001.jpg").first).to_be_visible()
    reason = preview(ui, "schedule", "refresh_bad", f"timestamp: {LEAP_DAY}")
    assert reason.startswith("bad is blocked.")
    assert "dog/001.jpg" in reason


def test_a_tick_builds_what_has_changed_and_the_next_is_skipped(ui, page):
    def ticks():
        query = """query($id: ScheduleSelector!) {scheduleOrError(scheduleSelector: $id)
        {... on Schedule {scheduleState {ticks {status skipReason}}}}}"""
        found = ui.graphql(query, id=REPOSITORY | {"scheduleName": "refresh_timed"})
        return found["scheduleOrError"]["scheduleState"]["ticks"]

    def set_schedule(cron):
        edit_catalog(ui, "timed", schedule=cron)
        reload = (
            'mutation {reloadRepositoryLocation(repositoryLocationName: "shardyard") {__typename}}'
        )
        ui.graphql(reload)

    page.goto(f"{ui.url}/assets/timed/release")
    expect(page.get_by_text("refresh_timed").first).to_be_visible()
    expect(page.get_by_text("No automations found")).to_have_count(0)
    picture(page, "timed-release")
    page.goto("about:blank")
    targeting = ui.asset("timed/release", "targetingInstigators {... on Schedule {name}}")
    assert {"name": "refresh_timed"} in targeting["targetingInstigators"]

    write_image(ui.project.data / "timed/dog/010.jpg")
    set_schedule("* * * * *")
    skipped = until(lambda: [t for t in ticks() if "Nothing is stale" in (t["skipReason"] or "")])
    set_schedule(NEVER)
    run, _ = runs_of(ui, "timed")
    assert (run["jobName"], run["status"]) == ("refresh_timed", "SUCCESS")
    assert "must be built" in run["tags"]["shardyard/reason"]
    assert len(ui.project.samples("timed")) == 7
    assert ui.project.release("timed").ref in skipped[0]["skipReason"]


def test_auto_datasets_follow_their_source_parents_and_joins(ui, page):
    project = ui.project

    def kept():
        status = project.run("status", "clean", "--json").json["clean"]
        return status["version"] and status["version"] == shown_version(ui, "clean") and status

    assert until(kept)["samples"] == 6
    write_image(project.data / "web/dog/new.jpg")
    shutil.copy(project.data / "web/cat/000.jpg", project.data / "web/cat/copy.jpg")
    tick(ui, "web")
    until(lambda: project.release("web").split("train").samples == 8)
    status = until(lambda: (found := kept()) and found["samples"] == 7 and found)
    assert set(status["parents"].values()) == {project.release(n).ref for n in ("web", "hashes")}
    # It has waited for its join, and so was built once for each change.
    until(lambda: [run["status"] for run in runs_of(ui, "clean")] == ["SUCCESS"] * 2)
    for name in DERIVED:
        page.goto(f"{ui.url}/assets/{name}/release")
        row = page.get_by_role("row").filter(has_text=re.compile("^preview"))
        row.evaluate("it => it.scrollIntoView()")
        picture(page, f"{name}-release")
        row.get_by_text("[Show Markdown]").click()
        image = page.get_by_alt_text("samples")
        expect(image).to_be_visible()
        assert image.evaluate("it => it.naturalWidth") > 100
        picture(page, f"{name}-preview")
    page.goto(f"{ui.url}/assets/clean/release?view=lineage&lineageScope=upstream&lineageDepth=4")
    expect(node(page, "release")).to_have_count(3)
    picture(page, "clean-lineage")
    assert unsynced(ui, "clean") == unsynced(ui, "hashes") == set()


def test_a_taken_port_is_a_wrong_call(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = project.with_pets().run("ui", "--port", taken.getsockname()[1])
    assert result.status == 2
    assert "--port" in result.err
