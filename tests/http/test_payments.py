"""Ten thousand payments, with lost replies, server errors and relays killed throughout."""

import random

import pytest

import outbox
from tests.http.fakes import LOST, OK, Reply
from tests.http.relayed import QUICK
from tests.rig import wait_until

PAYMENTS = 10_000
KILLS = 6


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", ["stripe", "none"])
def test_no_payment_is_made_twice_and_none_goes_missing(relayed, provider, name):
    chance = random.Random(3)
    errors = [Reply(500), Reply(503), Reply(502, acts=True), Reply(500, acts=True, stored=True)]

    def unreliable(request):
        draw = chance.random()
        return LOST if draw < 0.05 else chance.choice(errors) if draw < 0.10 else OK

    api = provider(name, unreliable)
    with relayed.sql.transaction():
        # A payment in doubt holds back its key, so each has its own.
        events = (outbox.Event("charges", {"n": n}, key=str(n)) for n in range(PAYMENTS))
        outbox.emit_many(relayed.sql, events)

    def start():
        return relayed.start(api.destination(retry=QUICK | {"max_attempts": 10}), lease="1s")

    running = [start(), start()]
    for kill in range(1, KILLS + 1):
        mark = PAYMENTS * kill // (KILLS + 1)
        wait_until(lambda: len(api.requests), 60, matches=lambda n, mark=mark: n >= mark)
        running.pop(0).kill()
        running.append(start())

    def settled(states):
        return states.keys() <= {"sent", "dead", "in_doubt"}

    wait_until(lambda: len(api.requests), 60, matches=lambda n: n >= PAYMENTS - 64 * KILLS)
    states = wait_until(relayed.states, 90, matches=settled, interval=0.5)
    made = api.count("n")
    assert max(made.values()) == 1
    rows = relayed.sql.execute("SELECT key, state FROM outbox.event_state").fetchall()
    assert len(rows) == PAYMENTS
    assert [key for key, state in rows if state == "sent" and key not in made] == []
    assert [key for key, state in rows if state == "dead" and key in made] == []
    if name == "none":
        assert len({request.body for request in api.requests}) == len(api.requests)
        assert states["sent"] > 0.8 * PAYMENTS
    else:
        # Only the stored 500s, a quarter of the errors, need an operator.
        assert states["sent"] > 0.98 * PAYMENTS
        assert len(api.requests) > 1.08 * PAYMENTS
