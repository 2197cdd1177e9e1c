"""`shardyard ui` as a person starts it, with its real web server and daemon, and Chromium."""

import json
import os
import shutil
import signal
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from shardyard_assets.orchestration.instance import dagster_home
from tests.helpers import free_port, wait_for
from tests.instances import new_instance

TIMEOUT_SECONDS, PAGE_SECONDS = 300, 90
REPOSITORY = {"repositoryLocationName": "shardyard", "repositoryName": "__repository__"}


class DagsterUi:
    def __init__(self, project, port):
        self.project, self.url = project, f"http://127.0.0.1:{port}"

    def graphql(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/graphql", body, headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
            answer = json.load(reply)
        assert "errors" not in answer, answer
        return answer["data"]

    def asset(self, key, fields):
        """Query the `fields` of the asset whose key is `key`, such as `pets/release`."""
        query = "query($key: AssetKeyInput!) {node: assetNodeOrError(assetKey: $key) "
        query += f"{{... on AssetNode {{{fields}}}}}}}"
        return self.graphql(query, key={"path": key.split("/")})["node"]

    def launch(self, job):
        """Start a job as its Launch button does. Returns the run's id."""
        launched = self.graphql(
            """mutation($job: JobOrPipelineSelector!) {launchRun(executionParams: {selector: $job})
            {__typename ... on LaunchRunSuccess {run {id}} ... on PythonError {message}}}""",
            job=REPOSITORY | {"jobName": job},
        )["launchRun"]
        assert "run" in launched, launched
        return launched["run"]["id"]

    def status(self, run_id):
        query = "query($id: ID!) {runOrError(runId: $id) {... on Run {status}}}"
        return self.graphql(query, id=run_id)["runOrError"]["status"]

    def outcome(self, run_id):
        """Wait for the run to end, and return its status."""
        ended = {"SUCCESS", "FAILURE", "CANCELED"}
        return until(lambda: {self.status(run_id)} & ended).pop()

    def processes(self):
        """Every live process that was started with this project's Dagster home."""
        found, home = [], str(dagster_home(self.project.catalog))
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("DAGSTER_HOME") == home:
                    found.append(process)
        return found


def until(condition):
    """Wait for `condition`. It is asked seldom, since each answer costs the server CPU time."""
    return wait_for(condition, TIMEOUT_SECONDS, every=1)


@contextmanager
def running_ui(project, tmp_path_factory, env=None):
    """Serve the project's catalog. At the end, check that Ctrl-C leaves no process behind."""
    if not dagster_home(project.catalog).exists():
        with new_instance(project, tmp_path_factory):
            pass
    ui = DagsterUi(project, port := free_port())
    command = project.spawn("ui", "--port", port, env=os.environ | (env or {}))
    try:
        assert "Starting" in command.stdout.readline()
        assert ui.url in command.stdout.readline()
        yield ui
    finally:
        with suppress(ProcessLookupError):
            os.killpg(command.pid, signal.SIGINT)
        _, err = command.communicate(timeout=TIMEOUT_SECONDS)
    assert (command.returncode, err, ui.processes()) == (0, "", [])


@contextmanager
def browser_page():
    """A page of a laptop's width, which can reach only this machine."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(PAGE_SECONDS * 1000)
        expect.set_options(timeout=PAGE_SECONDS * 1000)
        yield page
        browser.close()
