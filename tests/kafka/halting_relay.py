"""`outbox`, with a Kafka adapter that signals its own process once, at a chosen step.

Usage: python -m tests.kafka.halting_relay STEP SIGNAL relay ...
"""

import os
import signal
import sys

from outbox.adapters.kafka import KafkaAdapter
from outbox.adapters.kafka.transactions import Transactions
from outbox.relay.cli import main


def halt_at(step, number):
    send_batch, commit = KafkaAdapter.send_batch, Transactions.commit
    sending = halted = False

    def reach(here):
        nonlocal halted
        if sending and here == step and not halted:
            halted = True
            print("halting", flush=True)
            os.kill(os.getpid(), number)

    async def watched_send_batch(*arguments):
        nonlocal sending
        sending = True
        reach("before-send")
        return await send_batch(*arguments)

    async def watched_commit(transactions):
        reach("before-commit")
        await commit(transactions)
        reach("after-commit")

    KafkaAdapter.send_batch, Transactions.commit = watched_send_batch, watched_commit


if __name__ == "__main__":
    halt_at(sys.argv.pop(1), signal.Signals[sys.argv.pop(1)])
    main()
