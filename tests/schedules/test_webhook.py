import base64
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import dagster as dg
import pytest

from shardyard.definitions import load_definitions
from shardyard_assets.orchestration.runs import PROCESS_TAG
from shardyard_schedules import webhook
from shardyard_store.io.processes import this_process
from tests.helpers import free_port


class Receiver(BaseHTTPRequestHandler):
    """Answers with the server's `statuses` in turn, then with 200. None hangs up."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append((self.path, dict(self.headers), body))
        if status := self.server.statuses.pop(0) if self.server.statuses else 200:
            self.send_response(status, "SECRET")
            self.send_header("Location", "/elsewhere")
            self.end_headers()


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts, server.statuses = [], []
        monkeypatch.setenv("HOOK", f"http://me:SECRET%21@127.0.0.1:{server.server_port}/SECRET?t=1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def tick(project, instance, server, caplog, capfd):
    """One run has failed before the sensor is loaded. Afterwards the secret is looked for."""
    project.catalog.write_text(
        "webhook: ${HOOK}\ndatasets:\n  pets: {recipe: images, source: <gone>}\n"
    )
    project.run("build")
    caplog.set_level(logging.DEBUG, "urllib3")
    sensor = load_definitions(project.catalog).resolve_sensor_def("report_failures")
    results = []

    def run():
        cursor = results[-1].cursor if results else None
        results.append(sensor.evaluate_tick(dg.build_sensor_context(instance, cursor)))
        return results[-1].skip_message

    yield run
    assert "SECRET" not in f"{results}{caplog.text}{capfd.readouterr()}"
    files = [path for path in (project.root / ".shardyard").rglob("*") if path.is_file()]
    assert not any(b"SECRET" in path.read_bytes() for path in files)


def test_each_failed_run_is_told_once(project, instance, server, tick):
    project.run("build")
    failed = instance.get_runs()[0]
    job = load_definitions(project.catalog).resolve_job_def("build_pets")
    started = dg.DagsterRunStatus.STARTED
    instance.report_run_failed(instance.create_run_for_job(dg.job(name="theirs")(lambda: None)))
    no_process = f"{this_process().partition('.')[0]}.{2**22 + 1}"
    killed = instance.create_run_for_job(
        job, status=started, tags=job.run_tags | {PROCESS_TAG: no_process}
    )
    tick()
    assert tick() == "No further run has failed."
    (path, headers, first), (_, _, second) = server.posts
    assert (path, headers["Content-Type"]) == ("/SECRET?t=1", "application/json")
    assert base64.b64decode(headers["Authorization"].split()[1]) == b"me:SECRET!"
    assert (first["run_id"], first["job"], first["datasets"]) == (
        failed.run_id,
        "build_pets",
        ["pets"],
    )
    assert "<gone>. Restore it" in first["error"]
    assert "&lt;gone&gt;. Restore it" in first["text"]
    assert (second["run_id"], "killed" in second["text"]) == (killed.run_id, True)


def test_tries_are_bounded_and_keep_the_order(project, instance, server, tick, monkeypatch):
    monkeypatch.setattr(webhook, "_MAX_ATTEMPTS", 3)
    for _ in range(3):
        project.run("build")
    third, second, first, _ = (run.run_id for run in instance.get_runs())
    server.statuses = [503, None, 500, 302, 429]
    assert "it answers 503. That was attempt 1 of 3." in tick()
    assert "attempt 2 of 3" in tick()
    assert "it answers 302. Check its URL." in tick()
    assert f"was notified of the run {third[:8]}" in tick()
    tick()
    assert [body["run_id"] for *_, body in server.posts] == [first] * 3 + [second] + [third] * 2
    assert "was not notified" in instance.all_logs(first)[-1].message


def test_a_dead_or_unset_webhook_is_explained(project, tick, monkeypatch):
    project.run("build")
    monkeypatch.setenv("HOOK", f"https://127.0.0.1:{free_port()}/SECRET")
    assert "Connection refused" in tick()
    monkeypatch.delenv("HOOK")
    assert "line 1 (webhook): the environment variable HOOK is not set" in tick()
