"""Injects faults. Each is healed before its track moves on."""

import json
import random
import shutil
import signal
import time

from tests.faults.on_call import Operator
from tests.faults.plan import LEASE, STEPS
from tests.rig import wait_until

PAUSABLE = ("webhook", "keyless", "kafka", "exact")
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "term": signal.SIGTERM}


class Nemesis:
    """One track of a plan. A fault that found nothing to strike returns False."""

    def __init__(self, world, track, record):
        self.world = world
        self.faults = world.plan.tracks[track]
        self.random = random.Random(f"{world.plan.seed}-{track}")
        self.operator = Operator(world)
        self.record = record

    def run(self):
        started = time.monotonic()
        slot = self.world.plan.seconds / len(self.faults)
        for number, fault in enumerate(self.faults):
            due = started + slot * (number + self.random.uniform(0, 0.6))
            time.sleep(max(0, due - time.monotonic()))
            began = time.monotonic()
            if self.inject(fault) is not False:
                self.record(fault, began)

    def inject(self, fault):
        match fault.split():
            case [how, "relay", *step]:
                return self.strike_relay(SIGNALS[how], " ".join(step))
            case [how, name, "link"]:
                return self.break_link(how, name)
            case words:
                return getattr(self, "_".join(words))()

    def linger(self):
        """Mostly a blip, and sometimes longer than a lease."""
        time.sleep(self.random.choice([0.1, 0.3, 0.6, LEASE + 0.5]))

    def strike_relay(self, number, step):
        world = self.world
        if step == STEPS[0]:
            spared = None if number == signal.SIGSTOP else world.plan.spared
            slot = self.random.choice([n for n in range(len(world.relays)) if n != spared])
            if number == signal.SIGTERM:
                # Python has no handler for it until it has loaded the command.
                wait_until(lambda: world.relays[slot].log, 60)
            world.relays[slot].send(number)
        elif (slot := self.trap_relay(number, step)) is None:
            return False
        relay = world.relays[slot]
        if number == signal.SIGSTOP:
            time.sleep(self.random.choice(world.plan.pauses))
            relay.resume()
            return True
        world.replace_relay(slot)
        status = relay.wait()
        expected = 0 if number == signal.SIGTERM else -number
        assert status == expected, f"A relay exited with {status}:\n{relay.log[-3000:]}"
        return True

    def trap_relay(self, number, step):
        """Return the slot of the relay that reached `step`, if one did in time."""
        trap = self.world.trap
        everywhere = [*self.world.promises, "renamed"]
        # The sends that must never be repeated get most of the attention.
        choices = [["keyless"], everywhere]
        if self.world.kafka:
            choices += [["exact"], ["exact"], ["kafka"]]
        chosen = self.random.choice(choices)
        order = {"step": step, "signal": number}
        draft = trap.with_name("draft")
        for destinations, patience in [(chosen, 2.5), (everywhere, self.world.plan.patience)]:
            draft.write_text(json.dumps(order | {"destinations": destinations}))
            draft.rename(trap)
            deadline = time.monotonic() + patience
            while trap.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            try:
                trap.unlink()
            except FileNotFoundError:
                (sprung,) = trap.parent.glob("trap.*")
                sprung.unlink()
                return [relay.pid for relay in self.world.relays].index(int(sprung.suffix[1:]))
        return None

    def break_link(self, how, name):
        world = self.world
        links = {"database": world.database_links, "http": [world.http_link]}
        link = self.random.choice(world.kafka.links if name == "kafka" else links[name])
        if how == "cut":
            link.cut()
        elif how == "slow":
            link.delay(self.random.choice([0.01, 0.05, 0.3]))
        else:
            link.freeze(replies_only=how == "deafen")
        self.linger()
        # Whatever was held back may also be lost for good.
        if how in ("freeze", "deafen") and self.random.random() < 0.5:
            link.cut()
        link.restore()

    def crash_postgres(self):
        self.world.postgres.crash()
        self.world.postgres.start()

    def promote_standby(self):
        old = self.world.postgres
        standby = old.standby(synchronous=True)
        time.sleep(1)
        # Once this commit is confirmed, the standby has every one from before it was synchronous.
        old.execute("CREATE TABLE mark (); DROP TABLE mark")
        old.crash()
        standby.promote()
        self.world.fail_over(standby)
        shutil.rmtree(old.data)

    def crash_broker(self):
        self.world.kafka.brokers[0].restart()

    def kill_leader(self):
        kafka = self.world.kafka
        topic = self.world.topics[self.random.choice(["bulk", "exact"])]
        leader = kafka.brokers[kafka.leaders(topic)[0]]
        leader.kill()
        wait_until(
            lambda: kafka.leaders(topic)[0],
            120,
            matches=lambda id: id not in (-1, leader.id),
            interval=0.3,
        )
        leader.start()

    def replay(self):
        # Only where a duplicate is allowed, so that the checker needs no exceptions.
        destination = self.random.choice(["webhook", "kafka"] if self.world.kafka else ["webhook"])
        return self.operator.replay(destination)

    def pause(self):
        destination = self.random.choice([name for name in self.world.promises if name in PAUSABLE])
        self.operator.do(lambda admin: admin.pause(destination))
        self.linger()
        self.operator.do(lambda admin: admin.resume(destination))

    def prune(self):
        self.operator.prune()

    def resolve(self):
        return self.operator.resolve(calls_in_flight=True) > 0

    def change_route(self):
        """The start of a rolling deploy: `outbox relay` records the routes as it starts."""
        if not self.world.route_changes:
            return False
        self.operator.change_route()
        return True
