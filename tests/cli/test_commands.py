"""`status`, `list` and `show`, and the frame around them, as processes."""

import base64
import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.text import Text

from tests.cli.terminal import on_terminal, terminal_output
from tests.rig import wait_until
from tests.rig.docs import code_block
from tests.rig.relays import OUTBOX, environment

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m\u202e[/bold][red]:smile:\r\nforged"


def words(text):
    return " ".join(text.split())


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_status_counts_each_state_and_says_what_is_wrong(run, troubled, sql):
    sql.execute(
        "UPDATE outbox.destination SET paused_at = now(), paused_reason = 'upgrade' "
        "WHERE name = 'stream'"
    )
    status = json.loads(run("status", "--json", check=True).stdout)
    crm, stream = status["destinations"].values()
    states = ["pending", "retrying", "waiting", "scheduled", "dead", "in_doubt"]
    assert [crm[state] for state in states] == [1] * 6
    assert [stream[state] for state in states] == [0] * 6
    assert 600 <= crm["oldest_pending_seconds"] < 900 and stream["oldest_pending_seconds"] is None
    assert (status["unrouted"], status["relays"], stream["paused"]) == (1, ["relay-a"], True)

    text = run("status", check=True).stdout
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= 80
    assert re.search(r"crm( +1){6} +1\dm\d\ds", text)
    for expected in ("connection refused", "(upgrade). Run `outbox resume stream`", "1 live relay"):
        assert expected in words(text)


def test_status_points_at_retries_while_the_destination_is_not_yet_failing(run, troubled, sql):
    hint = "crm: 1 retrying. `outbox list --state retrying`"
    assert hint not in run("status", check=True).stdout
    sql.execute("UPDATE outbox.lease SET problem = NULL, failing_since = NULL")
    assert hint in run("status", check=True).stdout


def test_the_rate_counts_only_recent_acknowledgements(admin, shop):
    crm = shop.destination("crm", "orders")
    shop.receipt(crm, [1], sent=9_000, acknowledged_at=shop.now("-1h"))
    shop.receipt(crm, [2], sent=120, acknowledged_at=shop.now())
    assert admin.status().destinations["crm"].sent_per_second == 2


def test_watch_draws_graphs_outlives_an_outage_and_ends_on_ctrl_c(db, shop, troubled, proxy):
    link = proxy(db)
    watching = ("status", "--watch", "--interval", "100ms")
    with on_terminal(*watching, env={"OUTBOX_DATABASE_URL": link.url}) as (process, output):
        wait_until(lambda: "█" in output())
        link.cut()
        wait_until(lambda: "Trying again" in words(Text.from_ansi(output()).plain))
        link.restore()
        shop.destination("newcomer", "other")
        wait_until(lambda: "newcomer" in output())
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    assert "Traceback" not in output()


def test_list_filters_and_streams_json_lines(run, troubled):
    arguments = ["--destination", "crm", "--state", "dead,in-doubt", "--state", "sent"]
    listed = json_lines(run("list", *arguments, "--since", "2h", "--json", check=True).stdout)
    assert [(row["id"], row["state"], row["error"]) for row in listed] == [
        (troubled.ids["dead"], "dead", "HTTP 422"),
        (troubled.ids["in_doubt"], "in_doubt", None),
    ]
    latest = run("list", "--key", "7", "--topic", "ord*", "-r", "-n", "1", check=True).stdout
    _, row = latest.splitlines()
    assert re.match(rf"{troubled.ids['waiting']}  [-\d]+ [:\d]+Z  waiting  crm +orders +7", row)

    nothing = run("list", "--type", "order.placed", "--until", "4h", check=True)
    assert (nothing.stdout, nothing.stderr) == ("", "No events match.\n")


def test_show_tells_the_attempts_the_answer_and_what_an_event_waits_behind(run, troubled):
    dead = words(run("show", troubled.ids["dead"], env={"TZ": "IST-5:30"}, check=True).stdout)
    for expected in ('{"id": 7}', "tenant: acme", "+05:30 rejected: HTTP 422", "stream: sent at"):
        assert expected in dead
    assert "422 no such customer" in dead and "outbox retry --id" in dead

    story = json.loads(run("show", troubled.ids["waiting"].upper(), "--json", check=True).stdout)
    crm, stream = story["deliveries"]
    assert crm["waits_behind"] == {"id": troubled.ids["dead"], "state": "dead", "error": "HTTP 422"}
    assert (stream["state"], stream["waits_behind"], story["payload"]) == ("sent", None, {})


def test_a_binary_payload_comes_out_exact(db, run, shop):
    payload = bytes(range(256))
    event_id = shop.ids[shop.event(payload=payload)]
    command = [*OUTBOX, "show", event_id, "--payload", "--database-url", db]
    assert subprocess.check_output(command, env=environment()) == payload
    story = json.loads(run("show", event_id, "--json", check=True).stdout)
    assert base64.b64decode(story["payload_base64"]) == payload


def test_stored_text_cannot_steer_a_terminal_and_fits_80_columns(db, shop):
    crm = shop.destination("crm", "orders", paused_at=shop.now(), paused_reason=HOSTILE)
    headers = json.dumps({"note": HOSTILE})
    seq = shop.event(
        key=HOSTILE + "鍵" * 90, type=HOSTILE, payload=HOSTILE.encode(), headers=headers
    )
    shop.delivery(crm, seq, "dead", error=HOSTILE, response_body=HOSTILE.encode())
    shop.lease(crm, HOSTILE, problem=HOSTILE)
    for arguments in (["status"], ["list"], ["show", shop.ids[seq]]):
        output = terminal_output(*arguments, env={"OUTBOX_DATABASE_URL": db})
        uncoloured = re.sub(r"\x1b\[[\d;]*m", "", output)
        assert all(line.isprintable() and cell_len(line) <= 80 for line in uncoloured.split("\n"))
        assert r"\x1b[2J\x9b31m\u202e[/bold][red]:smile:\r\nforged" in "".join(uncoloured.split())


@pytest.mark.parametrize(
    "arguments", [["list"], ["status", "--watch", "--interval", "100ms", "--json"]]
)
def test_a_reader_that_leaves_early_ends_the_command_quietly(db, sql, arguments):
    sql.execute(
        "INSERT INTO outbox.event (id, lane, topic) "
        "SELECT gen_random_uuid(), 0, 'orders' FROM generate_series(1, 5000)"
    )
    env = environment({"OUTBOX_DATABASE_URL": db, "PYTHONUNBUFFERED": ""})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*OUTBOX, *arguments], env=env, **pipes) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["status", "--database-url", "postgresql://u:hunter2@127.0.0.1:1/x"], 1, "Cannot reach"),
        (["status", "--database-url", "mysql://u:hunter2@127.0.0.1/x"], 2, "cannot be read"),
        (["status", "--database-url", "postgresql://127.0.0.1:hunter2/x@127.0.0.1/x"], 2, "encode"),
        (["status", "--schema", "other"], 1, "outbox migrate --schema other"),
        (["list", "--destination", "crn"], 2, "Did you mean crm?"),
        (["list", "--since", "last week"], 2, "is not a time"),
        (["show", "7"], 2, "is not an event id"),
        (["show", "0" * 32], 1, "There is no event"),
    ],
)
def test_an_expected_failure_is_one_line(run, shop, arguments, status, expected):
    shop.destination("crm", "orders")
    result = run(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert expected in result.stderr and "hunter2" not in result.stderr


def test_the_url_is_enough_and_no_relay_library_is_loaded(cli, db):
    Path("outbox.toml").write_text('database_url = "${NO_URL}"\ndestinations.a.url = "${UNSET}"')
    assert "NO_URL, which is not set" in cli("status").stderr

    def imported(*arguments):
        result = cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}, check=True)
        return set(re.findall(r"\| +(\w+)", result.stderr))

    heavy = {"sqlalchemy", "alembic", "aiohttp", "confluent_kafka", "opentelemetry"}
    url = db.replace("postgresql://", "postgresql+asyncpg://")
    assert imported("status", "--database-url", url) & (heavy | {"psycopg"}) == {"psycopg"}
    assert imported("--help") & (heavy | {"psycopg", "rich", "typer"}) == {"typer"}


def test_the_shell_completes_commands_and_states(cli):
    def complete(line):
        env = {"_OUTBOX_COMPLETE": "complete_bash", "COMP_WORDS": line}
        return cli(env=env | {"COMP_CWORD": str(line.count(" "))}).stdout.split()

    assert complete("outbox sta") == ["status"]
    assert complete("outbox list --state d") == ["dead", "discarded"]


def test_the_manuals_python_example_runs(db, troubled, monkeypatch, capsys):
    monkeypatch.setenv("OUTBOX_DATABASE_URL", db)
    exec(code_block("docs/cli.md", "Admin.connect", "python"), {})
    assert f"{troubled.ids['dead']} HTTP 422" in capsys.readouterr().out
