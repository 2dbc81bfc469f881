"""Holes, lanes and receipts against a model of PostgreSQL's visibility rules."""

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from outbox.relay.db import Clock
from outbox.relay.journal import Journal
from outbox.relay.pending_receipts import PendingReceipts
from outbox.relay.progress import Progress
from outbox.relay.ranges import END, LaneRanges, Ranges
from outbox.schemas.message import Message

LANES = 3
EVERY_LANE = 2**LANES - 1
values = st.sets(st.integers(0, 20))
masks = st.integers(1, EVERY_LANE)
picks = st.integers(0, 1)


def members(ranges):
    return {seq for start, end in ranges for seq in range(start, end)}


@settings(derandomize=True, deadline=None)
@given(values, values)
def test_ranges_behave_as_sets(first, second):
    a, b = Ranges.of(sorted(first)), Ranges.of(sorted(second))
    assert a | b == Ranges.of(sorted(first | second))
    assert a & b == Ranges.of(sorted(first & second))
    assert a - b == Ranges.of(sorted(first - second))
    assert Ranges.parse(str(a)) == a
    assert {seq for seq in range(22) if seq in a} == members(a) == first


def in_lane(lane, seqs):
    return [Message(seq, lane, "t", "k", "", None, "", None, None) for seq in seqs]


def test_events_in_flight_amid_other_relays_events_do_not_splinter_receipts():
    pending, own = PendingReceipts(), in_lane(0, range(10, 1_000, 3))
    pending.add(0b01, Ranges.span(0, 1_000))
    pending.withhold(own)
    assert pending.take() == {0b01: Ranges.span(0, 10)}
    pending.settle(own[:100])
    assert pending.take() == {0b01: Ranges.span(10, 310)}

    # A lane that was taken over is further behind.
    pending.add(0b10, Ranges.span(0, 500))
    pending.withhold(in_lane(1, range(2, 500, 3)))
    pending.settle(own[100:])
    assert pending.take() == {0b01: Ranges.span(310, 1_000), 0b10: Ranges.span(0, 2)}


class ModelRelay:
    def __init__(self):
        self.lanes = 0
        self.progress = Progress()
        self.journal = Journal(None, Clock(), None, 1, lambda: None)
        self.in_hand = []
        self.acknowledged = []


class Outbox(RuleBasedStateMachine):
    """Writers draw, commit, roll back and unlock in any order while two relays trade lanes."""

    def __init__(self):
        super().__init__()
        self.lane_of = {}
        self.visible = set()
        self.drawn = {}  # By each writer that holds the table's lock.
        self.running = set()
        self.writers = 0
        self.preceded_by = {}
        self.now = 0.0
        self.relays = [ModelRelay(), ModelRelay()]
        self.receipts = LaneRanges()
        self.arrived = []
        self.crashed = False

    @rule(lane=st.integers(0, LANES - 1), which=st.integers(0, 3))
    def draw(self, lane, which):
        writer = sorted(self.running)[which] if which < len(self.running) else None
        if writer is None:
            writer = self.writers = self.writers + 1
            self.running.add(writer)
        seq = len(self.lane_of) + 1
        self.lane_of[seq] = lane
        self.preceded_by[seq] = self.visible | set(self.drawn.get(writer, ()))
        self.drawn.setdefault(writer, []).append(seq)

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 3), commit=st.booleans(), unlock=st.booleans())
    def finish(self, which, commit, unlock):
        writer = sorted(self.running)[-1 - which % len(self.running)]
        self.running.remove(writer)
        if commit:
            self.visible.update(self.drawn[writer])
        if unlock:
            self.drawn = {w: seqs for w, seqs in self.drawn.items() if w in self.running}

    @rule(pick=picks)
    def list_writers(self, pick):
        self.now += 1
        listing = {f"3/{w}": w if w in self.running else None for w in self.drawn}
        self.relays[pick].progress.note_writers(listing, self.now)

    @rule(pick=picks, limit=st.integers(1, 6), listings=st.integers(0, 2))
    def read(self, pick, limit, listings=1):
        relay = self.relays[pick]
        if not relay.lanes:
            self.claim(pick, EVERY_LANE)
        for _ in range(listings):
            self.list_writers(pick)
        if not set(relay.progress.awaited_xids) <= self.running:
            return
        unread = relay.progress.unread
        seen = [seq for seq in sorted(self.visible) if seq in unread.of_any_lane()][:limit]
        messages = [
            Message(seq, self.lane_of[seq], "t", "k", "", None, "", None, None)
            for seq in seen
            if unread.holds(self.lane_of[seq], seq)
        ]
        end = seen[-1] + 1 if len(seen) == limit else END
        relay.journal.passed(relay.progress.note_read(Ranges.of(seen), end), messages)
        relay.in_hand += messages

    @rule(pick=picks, lane=st.integers(0, LANES - 1), early=st.booleans(), limit=st.integers(1, 3))
    def commit_late(self, pick, lane, early, limit):
        """Single steps seldom line up like this: a writer is overtaken, and then commits."""
        for _ in range(2):
            self.draw(lane, len(self.running))
            self.draw(lane, len(self.running) - 1)
        self.finish(0, commit=True, unlock=True)
        self.read(pick, 1_000)
        if not early:
            self.read(pick, 1_000, listings=2)
        self.finish(0, commit=True, unlock=True)
        self.draw(lane, len(self.running))
        self.finish(0, commit=True, unlock=True)
        self.read(pick, limit, listings=int(early))

    @rule(pick=picks, count=st.integers(1, 4))
    def acknowledge(self, pick, count):
        relay = self.relays[pick]
        sent, relay.in_hand = relay.in_hand[:count], relay.in_hand[count:]
        for message in sent:
            earlier = {s for s in self.preceded_by[message.seq] if self.lane_of[s] == message.lane}
            assert earlier <= set(self.arrived), "overtaken"
            assert self.crashed or message.seq not in self.arrived, "repeated"
            self.arrived.append(message.seq)
        relay.journal.acknowledge(sent)
        relay.acknowledged += [message.seq for message in sent]

    @rule(pick=picks)
    def write_receipts(self, pick):
        for lanes, seqs in self.relays[pick].journal.receipts.take().items():
            self.receipts.add(lanes, seqs)
        for seq in self.relays[pick].acknowledged:
            assert self.receipts.holds(self.lane_of[seq], seq), "a successor would repeat it"

    @rule(pick=picks, wanted=masks)
    def claim(self, pick, wanted):
        if new := wanted & ~self.relays[0].lanes & ~self.relays[1].lanes:
            self.relays[pick].lanes |= new
            self.relays[pick].progress.add_lanes(new, self.receipts.groups)

    @rule(pick=picks, lanes=masks)
    def release(self, pick, lanes):
        relay = self.relays[pick]
        relay.in_hand = [message for message in relay.in_hand if not lanes >> message.lane & 1]
        relay.lanes &= ~lanes
        relay.progress.drop_lanes(lanes)
        self.write_receipts(pick)
        relay.journal.drop_lanes(lanes)

    @precondition(lambda self: len(self.arrived) > 3)
    @rule(pick=picks)
    def crash(self, pick):
        self.relays[pick], self.crashed = ModelRelay(), True

    @invariant()
    def no_receipt_covers_an_event_that_may_yet_need_sending(self):
        possible = self.visible.union(*(self.drawn[writer] for writer in self.running))
        for seq in possible - set(self.arrived):
            assert not self.receipts.holds(self.lane_of[seq], seq)

    def teardown(self):
        while self.running:
            self.finish(0, commit=True, unlock=True)
        self.drawn = {}
        for pick in (0, 1, 0, 1):
            self.claim(pick, EVERY_LANE)
            self.read(pick, 1_000)
            self.acknowledge(pick, 1_000)
            self.write_receipts(pick)
        assert set(self.arrived) == self.visible
        for lane in range(LANES):
            below_the_top = range(max(self.visible, default=0))
            assert all(self.receipts.holds(lane, seq) for seq in below_the_top), "a hole is open"


TestOutbox = Outbox.TestCase
TestOutbox.settings = settings(
    derandomize=True, deadline=None, max_examples=150, stateful_step_count=40
)
