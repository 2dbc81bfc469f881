"""The checker sees each kind of violation, and none in a sound history."""

import orjson
import pytest

from tests.faults import checker
from tests.faults.checker import Arrival, Promise
from tests.faults.ledger import KEYS_PER_STREAM, Entry

FIRST = Entry("a", "orders", 0, 0, 1, id="id-a")
SECOND = Entry("b", "orders", 0, KEYS_PER_STREAM, 1)
SCHEDULED = Entry("c", "orders", 0, 2 * KEYS_PER_STREAM, 1, "scheduled")
ELSEWHERE = Entry("d", "users", 0, 1, 1)
ROLLED_BACK = Entry("e", "orders", 0, 0, 1)


def arrival(entry):
    body = orjson.dumps(entry.payload(entry.first))
    return Arrival(f"id-{entry.nonce}", body, entry.key(entry.first))


A, B, C = map(arrival, [FIRST, SECOND, SCHEDULED])


@pytest.mark.parametrize(
    ("arrivals", "once", "expected"),
    [
        ([C, A, B], True, []),
        ([A, B, A, C], False, []),
        ([A, B, A._replace(effect=False), C], True, []),
        ([A, B, A, C], True, [checker.TWICE]),
        ([A, C], False, [checker.LOST]),
        ([B, A, B, C], False, [checker.OUT_OF_ORDER]),
        ([A, B, C, arrival(ROLLED_BACK)], False, [checker.UNCOMMITTED]),
        ([A, B, C, arrival(ELSEWHERE)], False, [checker.MISROUTED]),
        ([A._replace(id="new"), B, C], False, [checker.WRONG_ID]),
        ([A, B, B._replace(id="new"), C], False, [checker.WRONG_ID]),
        ([A, B, C._replace(id=B.id)], False, [checker.WRONG_ID]),
        ([A, B._replace(body=B.body + b" "), C], False, [checker.WRONG_BYTES]),
        ([A, B._replace(key="other"), C], False, [checker.WRONG_BYTES]),
    ],
)
def test_the_checker_names_what_went_wrong(arrivals, once, expected):
    committed = [FIRST, SECOND, SCHEDULED, ELSEWHERE]
    found = checker.check(committed, Promise(["orders"], once=once, keyed=True), arrivals)
    assert [kind for kind, _ in found] == expected
