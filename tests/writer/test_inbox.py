import uuid

import pytest

import outbox
from tests.rig import wait_until
from tests.writer.apps import waiting_for_locks


def test_each_consumer_claims_an_event_once_and_a_rollback_frees_it(app):
    id = uuid.uuid4()
    assert app.claim("billing", id) is True
    app.rollback()
    with app.savepoint(keep=False):
        assert app.claim("billing", id)
    assert app.claim("billing", id)
    assert app.claim("billing", id) is False
    app.commit()
    assert not app.claim("billing", str(id))
    assert app.claim("shipping", id)


@pytest.mark.parametrize(("ending", "second_handles"), [("commit", False), ("rollback", True)])
def test_of_two_racing_copies_one_is_handled(app, connect, sql, background, ending, second_handles):
    first, other = connect("psycopg"), connect("psycopg")
    assert first.claim("billing", "1")
    second = background(app.claim, "billing", "1")
    wait_until(lambda: waiting_for_locks(sql))
    assert other.claim("shipping", "1")
    other.commit()
    getattr(first, ending)()
    assert second.result(30) is second_handles
    app.commit()
    assert sql.execute("SELECT consumer FROM outbox.inbox ORDER BY 1").fetchall() == [
        ("billing",),
        ("shipping",),
    ]


def test_a_batch_returns_its_new_ids_once_each_in_order(app):
    id, awkward = uuid.uuid4(), 'NULL,"{}\\%s'
    app.claim("billing", "seen")
    ids = iter(["z", id, "seen", 7, "z", str(id), awkward])
    assert app.call(outbox.inbox, "claim_many", "billing", ids) == ["z", id, 7, awkward]
    assert app.call(outbox.inbox, "claim_many", "billing", []) == []
    assert not app.claim("billing", awkward)


def test_overlapping_batches_do_not_deadlock(connect, sql, background):
    def handle(app, ids):
        new = outbox.inbox.claim_many(app.tx, "billing", ids)
        app.commit()
        return new

    holder = connect("psycopg")
    holder.claim("billing", "b")
    batches = [background(handle, connect("psycopg"), list(ids)) for ids in ("abc", "cba")]
    wait_until(lambda: waiting_for_locks(sql) == 2)
    holder.commit()
    assert sorted(id for batch in batches for id in batch.result(30)) == ["a", "c"]


def test_bad_claims_are_refused_and_the_transaction_stays_usable(connect):
    app = connect("psycopg")
    for mark in (("", "1"), ("c", ""), ("c", None), ("c", b"1"), ("c", "\0"), ("c", "x" * 1_025)):
        with pytest.raises(outbox.InvalidEventError):
            app.claim(*mark)
    with pytest.raises(outbox.InvalidEventError, match="list of ids"):
        outbox.inbox.claim_many(app.tx, "c", "one-id")
    assert app.claim("c", "1")
