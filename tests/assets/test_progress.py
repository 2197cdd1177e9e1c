import os
import pty
import re
from contextlib import suppress

from shardyard_assets.progress import LineProgress, describe


def test_rate_and_time_left():
    assert describe(2000, 11_000, "samples", 20) == "2,000 of 11,000 samples, 100/s, 0:01:30 left"
    assert describe(1, 3, "tars", 100) == "1 of 3 tars, 0.01/s, 0:03:20 left"
    assert describe(1, 108, "times", 13) == "1 of 108 times"
    assert describe(0, 3, "tars", 100) == "0 of 3 tars"


def test_a_log_gets_lines():
    lines = []
    with LineProgress(lines.append, every=0).stage("pets", 5, "samples") as advance:
        advance(2)
        advance(3)
    assert [line.partition(",")[0] for line in lines] == [f"pets: {n} of 5 samples" for n in (2, 5)]


def test_a_terminal_gets_a_bar(project):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    build = project.with_pets().spawn("build", stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert "published: 20 samples" in build.communicate()[0]
    assert re.search(r"pets .*20 of 20 samples, [\d.]+/s, 0:00:00 left", shown.decode())
