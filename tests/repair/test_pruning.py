import shlex
import tomllib

import outbox
from outbox.relay.config import Config
from outbox.relay.retention.periods import Periods
from tests.repair.tables import DAY
from tests.rig import wait_until
from tests.rig.docs import code_block


def test_relays_prune_under_load_and_keep_what_is_unsent_dead_or_unrouted(shop, admin, tables):
    shop.crm.respond = lambda request: 400 if request.json == "bad" else None
    shop.drain()
    admin.pause("payments")
    for _ in range(2):
        shop.open(retention="1s")

    written = 0
    # Writing goes on until pruning has been seen to work beside it.
    while (
        written < 2_000 or tables.value("SELECT min(seq) FROM outbox.event WHERE key <> 'x'") < 500
    ):
        assert written < 100_000
        with shop.sql.transaction():
            numbers = range(written, written := written + 100)
            outbox.emit_many(shop.sql, [outbox.Event("orders", n, key=n % 50) for n in numbers])
        with shop.sql.transaction(force_rollback=True):
            outbox.emit(shop.sql, "orders", "rolled back")
        shop.emit("bad", key="x")
        shop.emit({}, topic="charges")
        shop.emit("lost", topic="legacy")
        wait_until(lambda: len(shop.crm.effects) >= written - 300)

    rounds = written // 100
    shop.wait_for_dead(1)
    shop.wait_for_states(dead=1, waiting=rounds - 1, pending=rounds, unrouted=rounds)
    assert sorted(shop.arrived()) == list(range(written))
    assert admin.status().unrouted == rounds
    wait_until(lambda: tables.count("delivery") == tables.count("unrouted") == rounds)

    admin.resume("payments")
    shop.wait_for_states(dead=1, waiting=rounds - 1, unrouted=rounds)
    assert len(shop.payments.effects) == rounds


def test_prune_asks_and_deletes_only_what_is_finished(shop, tables, admin):
    crm = tables.destination("crm", "orders")
    tables.events([1, 2])
    tables.events([3], age=5 * DAY)
    tables.receipt(crm, range(4), age=0)
    tables.deliveries(crm, [2], "dead")

    assert "Delete 1 event older than" in shop.run("prune", input="n\n", status=1).stderr
    dry_run, for_real = code_block("docs/retention.md", "outbox prune").splitlines()
    assert "Would delete 1 event" in shop.run(*shlex.split(dry_run)[1:]).stdout
    assert tables.seqs() == [1, 2, 3]
    report = shop.json(*shlex.split(for_real)[1:])
    assert (report["events"], report["kept"], tables.seqs()) == (2, 1, [2])
    assert [(change.action, change.count) for change in admin.changes()] == [("prune", 2)]
    assert "not a duration" in shop.run("prune", "--older-than", "3", status=2).stderr


def test_prune_without_a_file_keeps_to_the_relays_retention(shop, tables):
    relay = shop.open(retention="30d")
    shop.wait_for(shop.emit(1), "sent")
    wait_until(lambda: tables.value("SELECT periods FROM outbox.housekeeping"))
    relay.term()
    tables.connection.execute("UPDATE outbox.event SET created_at = now() - interval '10 days'")
    assert shop.json("prune", "--yes")["events"] == 0
    shorter = shop.relays.write_config(shop.settings(retention="9d"))
    assert shop.json("prune", "--yes", "--config", shorter)["events"] == 1


def test_the_manual_shows_the_default_periods():
    address = {"database_url": "postgresql:///shop"}
    shown = tomllib.loads(code_block("docs/retention.md", "inbox_retention"))
    assert Periods.of(Config.model_validate(address | shown)) == Periods.of(
        Config.model_validate(address)
    )
