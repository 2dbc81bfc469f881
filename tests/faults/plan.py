"""What a run will do, drawn from its seed."""

import random
from dataclasses import dataclass

LEASE = 2
ENDURANCE = 270
STEPS = ("at any moment", "before a send", "during a send", "after an ack", "after a receipt")
RELAY_FAULTS = [f"{how} relay {step}" for how in ("kill", "stop", "term") for step in STEPS]
LINK_FAULTS = ("cut", "freeze", "deafen", "slow")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each track's faults happen in turn, spread over `seconds`. The tracks overlap."""

    seed: int
    seconds: float
    tracks: list[list[str]]
    events: int = 0  # In bulk, for Kafka, on top of the small transactions.
    brokers: int = 0
    pooled: bool = False
    relays: int = 3
    spared: int | None = None  # This relay is never ended, so that a leak has time to show.
    misbehaviour: float = 0.01  # The share of HTTP requests that meet each kind of trouble.
    pauses: tuple[float, ...] = (0.5, LEASE + 1, LEASE + 1)  # How long a stopped relay stays so.
    patience: float = 4  # How long a trap waits for a relay to reach its step.
    late_commits: float = 0.06
    stall: float = 60  # How long the backlog may stay unchanged at the end before it is stuck.
    longest_drain: float = 300
    expiring: bool = True  # Relays prune after seconds, and the tables must end up empty.
    bug: str | None = None


def links(name):
    return [f"{how} {name} link" for how in LINK_FAULTS]


def soak_plan(seed):
    """Any four seeds in a row reach every kind of fault. One in twenty is long, to show growth."""
    long = seed % 20 == 1
    rounds = 6 if long else 1
    brokers = 3 if seed % 4 == 0 else 1
    half = seed // 2 % 2
    decks = [
        RELAY_FAULTS if long else RELAY_FAULTS[half::2],
        ["crash postgres", "promote standby"],
        ["kill leader" if brokers == 3 else "crash broker"],
        links("database") * 4,
        links("kafka"),
        links("http") * 2,
        ["replay", "pause", "resolve"] * 2 + ["prune"] + ["change route"] * 3,
    ]
    deal = random.Random(seed).sample
    return Plan(
        seed=seed,
        seconds=ENDURANCE if long else 22,
        tracks=[[f for _ in range(rounds) for f in deal(deck, len(deck))] for deck in decks],
        events=1_200_000 if long else 200_000,
        expiring=long,
        brokers=brokers,
        pooled=seed % 3 == 0,
        spared=0 if seed % 2 else None,
    )
