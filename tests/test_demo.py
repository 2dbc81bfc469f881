"""`outbox demo`. tests/test_packaging.py runs it on the embedded broker."""

import re

import pytest
from typer.testing import CliRunner

from outbox.relay.cli import app
from outbox.relay.demo.partners import Partners
from outbox.relay.demo.tally import Tally, tally


def test_the_demo_runs_on_a_real_broker_and_leaves_the_users_things_alone(cli, kafka, sql, db):
    result = cli("demo", "--kafka", kafka.bootstrap_servers, env={"OUTBOX_DATABASE_URL": db})

    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"SIGKILL, [1-9]\d* deliveries short", result.stdout)
    assert re.search(r"Kafka records +450 +0 +0 +0 ", result.stdout)
    assert re.search(r"Webhooks +450 +0 +0 +0 +[1-9]", result.stdout)
    assert re.search(r"Charges +450 +0 +0 +0 +0", result.stdout)
    assert re.search(r"Calls: [2-9]\. Charges: 1\.", result.stdout)
    assert sql.execute("SELECT count(*) FROM outbox.destination").fetchone() == (0,)
    topic = re.search(r"outbox-demo-\w+", result.stdout).group()
    assert topic not in kafka.admin.list_topics(timeout=60).topics


def test_the_demo_fails_when_a_customer_is_charged_twice(monkeypatch):
    charge = Partners.charge

    def forget_keys(self, order, key):
        return charge(self, order, f"{key}-{len(self.payment_calls)}")

    monkeypatch.setattr(Partners, "charge", forget_keys)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 1
    assert "FAILED" in result.output


def test_the_demo_says_how_to_find_postgres(cli, tmp_path):
    result = cli("demo", env={"OUTBOX_PG_BIN": str(tmp_path)})
    assert result.returncode == 1
    assert "holds no initdb" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("arrivals", "expected", "sound"),
    [
        ([2, 1, 3], Tally(3, 0, 0, 0, 0), True),
        ([1, 2, 3, 1], Tally(3, 0, 0, 0, 1), True),
        ([1, 2], Tally(2, 1, 0, 0, 0), False),
        ([1, 2, 3, 4], Tally(3, 0, 1, 0, 0), False),
        ([3, 2, 1], Tally(3, 0, 0, 1, 0), False),
    ],
)
def test_the_tally_sees_each_kind_of_fault(arrivals, expected, sound):
    counts = tally({1: 10, 2: 20, 3: 10}, arrivals)
    assert counts == expected
    assert counts.is_sound(may_repeat=True) == sound
