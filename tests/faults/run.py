"""One run: write under faults, heal, drain, and check."""

import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.faults.checker import Violations, check
from tests.faults.gauges import Gauges
from tests.faults.nemesis import Nemesis
from tests.faults.on_call import Operator
from tests.faults.plan import LEASE
from tests.faults.world import World


@dataclass
class Result:
    seed: int
    events: int = 0
    faults: Counter = field(default_factory=Counter)
    violations: Violations = field(default_factory=Violations)
    peak_mb: int = 0
    peaks: dict = field(default_factory=dict)

    def __str__(self):
        return f"Seed {self.seed}: {self.violations or 'no violation'}"


def run(plan, folder, kafka=None):
    """`folder` gets every process's log, and the order of events in run.log."""
    try:
        with World(plan, folder, kafka) as world:
            world.start()
            return _run(world)
    except Exception as error:
        error.add_note(f"Seed {plan.seed}. The logs are in {folder}")
        raise


def _run(world):
    result = Result(world.plan.seed)
    gauges = Gauges(world)
    gauges.start()
    world.callback(gauges.finished.set)
    _inject_faults(world, result)
    operator = Operator(world)
    world.note("faults are over")
    _calm_down(world, operator)
    if stuck := _drain(world, operator):
        result.violations["relays", "never drained"].append(stuck)
    else:
        world.note("drained")
        if world.plan.expiring:
            operator.prune()
        for problem in gauges.growth():
            result.violations["relays", "not flat"].append(problem)
    result.peak_mb, result.peaks = gauges.peak_mb, gauges.peaks()

    for relay in world.launcher.started:
        if "Traceback" in relay.log:
            result.violations["relays", "raised"].append(relay.log.partition("Traceback")[2][:3000])
    for relay in world.relays:
        if not relay.running:
            result.violations["relays", "exited unasked"].append(relay.log[-2000:])
        relay.kill()
    world.note("checking")
    committed = world.committed()
    result.events = sum(entry.count for entry in committed)
    for destination, promise in world.promises.items():
        for kind, example in check(committed, promise, world.arrivals(destination)):
            result.violations[destination, kind].append(example)
    return result


def _inject_faults(world, result):
    struck = []

    def record(fault, began):
        struck.append(fault)
        world.note(f"{fault}, for the last {time.monotonic() - began:.1f} s")

    tracks = [Nemesis(world, track, record) for track in range(len(world.plan.tracks))]
    with ThreadPoolExecutor(len(tracks)) as pool:
        list(pool.map(Nemesis.run, tracks))
    result.faults.update(struck)


def _calm_down(world, operator):
    (world.folder / "calm").touch()
    world.writers.send(signal.SIGTERM)
    while world.route_changes:
        operator.change_route()
    # A relay that knows the last configuration must be there for the added destination.
    if not world.has_current_relay():
        world.relays[-1].kill()
        world.replace_relay(len(world.relays) - 1)
    assert world.writers.wait(180) == 0, world.writers.log


def _drain(world, operator):
    """Return what is unfinished, once nothing is or nothing moves."""
    calm_since = moved_at = time.monotonic()
    previous = None
    give_up_at = calm_since + world.plan.longest_drain
    while (now := time.monotonic()) < min(moved_at + world.plan.stall, give_up_at):
        time.sleep(0.2)
        # Counting a large backlog would take processor time that the relays need.
        if operator.sees_sends():
            moved_at = now
        elif not (left := operator.unfinished()):
            break
        else:
            if left != previous:
                previous, moved_at = left, time.monotonic()
                world.note(f"unfinished: {left}")
            if "keyless in_doubt" in left:
                operator.resolve(calls_in_flight=now - calm_since < LEASE)
            operator.retry_bystanders()
            time.sleep(sum(left.values()) / 100_000)
    return operator.unfinished()
