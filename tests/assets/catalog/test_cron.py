"""The catalog's `schedule`, `verify` and `webhook`."""

from datetime import UTC, datetime, timedelta
from itertools import islice, product

import dagster as dg
import pytest
from cronsim import CronSim
from dagster._utils.schedules import cron_string_iterator, is_valid_cron_string
from hypothesis import example, given
from hypothesis import strategies as st

from shardyard.definitions import load_definitions
from shardyard_assets.catalog import load_catalog
from shardyard_assets.catalog.cron import checked_cron

HEAD = "datasets:\n  pets:\n    recipe: images\n    source: data\n"
START = datetime(2027, 1, 1, 0, 0, 30, tzinfo=UTC)


def field(low, high):
    """A strategy for a field's text, with the values that it stands for."""
    numbers, steps = st.integers(low, high), st.integers(1, high)
    spans = st.tuples(st.sets(numbers, min_size=2, max_size=2).map(sorted), steps)
    term = numbers.map(lambda n: (str(n), {n})) | spans.map(
        lambda s: (f"{s[0][0]}-{s[0][1]}/{s[1]}", set(range(s[0][0], s[0][1] + 1, s[1])))
    )
    lists = st.lists(term, min_size=1, max_size=3).map(
        lambda terms: (",".join(t[0] for t in terms), set().union(*(t[1] for t in terms)))
    )
    every = steps.map(lambda n: (f"*/{n}" if n > 1 else "*", set(range(low, high + 1, n))))
    return every | lists


@given(field(0, 59), field(0, 23), field(1, 31), field(1, 12), field(0, 7), st.booleans())
@example(("0", {0}), ("3", {3}), ("29", {29}), ("feb", {2}), ("*", set()), False)
@example(("0", {0}), ("3", {3}), ("31", {31}), ("4,6", {4, 6}), ("*", set()), False)
@example(("0", {0}), ("3", {3}), ("*", set()), ("*", {1}), ("MON-fri", {1, 2, 3, 4, 5}), True)
def test_dagster_ticks_as_an_accepted_line_says(minute, hour, day, month, weekday, by_weekday):
    days = ["*", month[0], weekday[0]] if by_weekday else [day[0], month[0], "*"]
    start = datetime(2027, 1, 1, tzinfo=UTC)
    expected = (
        date.replace(hour=h, minute=m)
        for date in (start + timedelta(n) for n in range(3300))
        if date.month in month[1]
        and (
            date.isoweekday() % 7 in {n % 7 for n in weekday[1]}
            if by_weekday
            else date.day in day[1]
        )
        for h in sorted(hour[1])
        for m in sorted(minute[1])
    )
    line, expected = " ".join([minute[0], hour[0], *days]), list(islice(expected, 2))
    if not expected:
        with pytest.raises(ValueError, match="never comes"):
            checked_cron(line)
        return
    line = checked_cron(line)
    assert is_valid_cron_string(line)
    assert list(islice(cron_string_iterator(start.timestamp(), line, "UTC"), 2)) == expected


def dagster_ticks(line, count):
    return list(islice(cron_string_iterator(START.timestamp(), line, "UTC"), count))


@pytest.mark.parametrize("position", range(5))
def test_dagster_and_cronsim_agree_on_every_accepted_field(position):
    values = ["*", "0", "1", "07", "23", "59", "sun", "sat", "dec", "l", "lw", "5l", "1#2", "?", ""]
    ranges = [f"{first}-{last}" for first in values for last in values]
    accepted = 0
    for term, rest in product([*values, *ranges], ["", "/3", "/7", "/60", "/2/2", ",2"]):
        fields = ["0", "3", "*", "*", "*"]
        fields[position] = term + rest
        try:
            line = checked_cron(" ".join(fields))
        except ValueError:
            continue
        accepted += 1
        assert is_valid_cron_string(line), line
        assert dagster_ticks(line, 8) == list(islice(CronSim(line, START), 8)), line
    assert accepted > 15


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 3 lw * *", "the day of the month 'lw' should be like"),
        ("0 3 * * 5l", "the day of the week '5l' should be like"),
        ("0 3 * * 1/2", "the day of the week '1/2' should be like"),
        ("0 5-5 * * *", "the range '5-5' should run upward"),
        ("0 3 * feb-2 *", "the range 'feb-2' should run upward"),
        ("0 3 30 feb mon", "never comes"),
    ],
)
def test_what_only_cronsim_reads_right_is_refused(line, message):
    expected = list(islice(CronSim(line, START), 8))
    assert not is_valid_cron_string(line) or dagster_ticks(line, 8) != expected
    with pytest.raises(ValueError, match=message):
        checked_cron(line)


def test_a_line_with_both_kinds_of_day_ticks_on_either():
    ticks = dagster_ticks(checked_cron("0 3 */10 * mon"), 5)
    assert [each.day for each in ticks] == [1, 4, 11, 18, 21]  # 4 January 2027 is a Monday


@pytest.mark.parametrize(
    ("text", "cron", "timezone"),
    [
        ("0  3 * * *", "0 3 * * *", "UTC"),
        ('"@daily"', "0 0 * * *", "UTC"),
        ('{cron: "0 03 * * Sun", timezone: Asia/Kolkata}', "0 03 * * sun", "Asia/Kolkata"),
    ],
)
def test_schedules_are_on_from_the_start(project, text, cron, timezone):
    project.catalog.write_text(f"{HEAD}    schedule: {text}\n    verify: {text}\n")
    found = {
        each.name: (each.cron_schedule, each.execution_timezone, each.default_status.name)
        for each in load_definitions(project.catalog).schedules
    }
    assert found == dict.fromkeys(["refresh_pets", "verify_pets"], (cron, timezone, "RUNNING"))


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ('schedule: "0 3 * *"', 5, "five fields"),
        ('schedule: "0 0 3 * * *"', 5, "five fields"),
        ("schedule: */5 * * * *", 5, "Quote a value that starts with '*' or '@'"),
        ("schedule: * * * * *", 5, "Quote a value that starts with '*' or '@'"),
        ("verify: @daily", 5, "Quote a value that starts with '*' or '@'"),
        ("schedule: nightly", 5, "five fields"),
        ("schedule: true", 5, "five fields"),
        ('verify: "0 24 * * *"', 5, "the hour '24' should be from 0 to 23"),
        ('schedule: "*/90 * * * *"', 5, "step in '*/90' should be from 1 to 59"),
        ('schedule: "*/0 * * * *"', 5, "step"),
        ('schedule: "0 22-2 * * *"', 5, "should run upward"),
        ('schedule: "0 3 * * ?"', 5, "the day of the week"),
        ('schedule: "0 3 30 2 *"', 5, "never comes"),
        ("schedule: {timezone: UTC}", 5, "'cron' is missing"),
        ("schedule:\n      cron: 0 3 * * *\n      timezon: UTC", 7, "Did you mean 'timezone'"),
        ("schedule:\n      cron: 0 3 * * *\n      timezone: berlin", 7, "perhaps 'Europe/Berlin'"),
        ("schedule:\n      timezone: UTC+2\n      cron: 0 3 * * *", 6, "a time zone's name"),
        ("schedule:\n      timezone: UTC\n      cron: 61 3 * * *", 7, "from 0 to 59"),
        ("schedul: 0 3 * * *", 5, "Did you mean 'schedule'"),
        ("checks: {custom: [balanced]}", 5, "`module:name`"),
        ("checks: {custom: ['a:b', 'a:b']}", 5, "a check twice"),
        ("checks: {max_shrink: 50}", 5, "less than or equal to 1"),
    ],
)
def test_a_mistake_gives_its_line(project, text, line, message):
    project.catalog.write_text(f"{HEAD}    {text}\n")
    result = project.run("build")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert f"shardyard.yaml, line {line}" in result.err
    assert message in result.err
    assert not project.store.exists()


def test_a_wrong_schedule_and_a_cycle_leave_the_others_in_the_ui(project):
    entry = {"recipe": "images", "source": "data", "schedule": "@daily"}
    derived = {"recipe": "posteriors", "params": {"encoder": "a:b"}, "schedule": "@daily"}
    project.write_catalog(
        good=entry,
        late=entry | {"schedule": "0 25 * * *"},
        child=derived | {"from": "late"},
        hen=derived | {"from": "egg"},
        egg=derived | {"from": "hen"},
    )
    definitions = load_definitions(project.catalog)
    dg.Definitions.validate_loadable(definitions)
    assert {each.name for each in definitions.schedules} == {"refresh_good", "refresh_child"}
    graph = definitions.resolve_asset_graph()
    assert len(graph.get_all_asset_keys()) == 2 * 4 + 3
    for name, message in (("late", "the hour '25'"), ("hen", "cycle"), ("egg", "cycle")):
        assert message in graph.get(dg.AssetKey([name, "release"])).description


@pytest.mark.parametrize(
    "url", ["hooks.example/SECRET", "http://a:SECRET/", "[SECRET]", "http://a/ SECRET"]
)
def test_a_wrong_webhook_is_not_shown(project, url):
    project.catalog.write_text(f"{HEAD}webhook: {url}\n")
    result = project.run("plan")
    assert result.status == 2
    assert "line 5 (webhook)" in result.err
    assert "SECRET" not in result.err


def test_only_the_caller_of_the_webhook_needs_its_variable(project):
    project.with_pets(2)
    project.catalog.write_text(
        f"webhook: http://a/SECRET/${{UNSET}}\n{project.catalog.read_text()}"
    )
    assert project.build()["published"]
    assert "SECRET" not in repr(load_catalog(project.catalog))
