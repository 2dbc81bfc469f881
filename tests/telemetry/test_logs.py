import json
import logging
import sys

import pytest

from outbox.relay.telemetry.logs import Damper, JsonFormatter, TextFormatter


def record(template, *arguments, at=0.0, level=logging.WARNING, exc_info=None):
    made = logging.LogRecord("outbox.relay", level, "", 0, template, arguments, exc_info)
    made.created = at
    return made


def test_an_hour_of_failures_gives_a_few_lines_that_count_the_rest():
    damper = Damper(["crm"])
    hour = [record("%s refused event %s", "crm", n, at=n / 10) for n in range(36_000)]
    shown = [line for line in hour if damper.filter(line)]
    assert 5 < len(shown) <= 12
    assert sum(line.suppressed + 1 for line in shown) == hour.index(shown[-1]) + 1
    assert TextFormatter().format(shown[5]).endswith("(599 more like this were not shown)")


def test_one_destinations_flood_hides_no_other_news():
    damper = Damper(["crm", "stream"])
    assert not [damper.filter(record("%s is down", "crm")) for _ in range(10)][-1]
    assert damper.filter(record("%s is down", "stream"))
    assert damper.filter(record("%s is paused", "crm"))
    assert all(damper.filter(record("%s lanes", n, level=logging.INFO)) for n in range(32))


def test_a_new_outage_is_reported_at_once():
    damper = Damper()
    for second in range(3_000):
        damper.filter(record("down", at=second))
    assert all(damper.filter(record("down", at=4_000)) for _ in range(5))


@pytest.mark.parametrize("formatter", [JsonFormatter, TextFormatter])
def test_secrets_are_masked_in_messages_and_tracebacks(formatter):
    secret = 'hunter2"hunter2'
    try:
        raise ValueError(f"bad token {secret}")
    except ValueError:
        line = formatter([secret, ""]).format(record("sent %s", secret, exc_info=sys.exc_info()))
    assert "hunter2" not in line
    assert "sent ***" in line
    assert "ValueError: bad token ***" in line


def test_a_reply_cannot_forge_a_line_or_steer_the_terminal():
    line = record("%s said %s", "crm", "no\n2027 INFO fine\x1b[2J")
    Damper(["crm"]).filter(line)
    assert TextFormatter().format(line) == (
        r"1970-01-01T00:00:00.000Z WARNING crm said no\n2027 INFO fine\x1b[2J"
    )
    assert JsonFormatter().format(line).isprintable()
    assert json.loads(JsonFormatter().format(line)) == {
        "time": "1970-01-01T00:00:00.000Z",
        "level": "warning",
        "logger": "outbox.relay",
        "message": "crm said no\n2027 INFO fine\x1b[2J",
        "destination": "crm",
    }
