"""`make soak`."""

import argparse
import itertools
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from operator import attrgetter
from pathlib import Path

from tests.faults.plan import soak_plan
from tests.faults.run import Result, run
from tests.faults.world import linked_kafka

SEEDS = range(1, 21)
LEAST_FAULTS = 1_000
LEAST_EVENTS = 5_000_000


def run_and_report(plan, kafka):
    folder = Path(tempfile.mkdtemp(prefix=f"outbox-soak-{plan.seed}-"))
    started = time.monotonic()
    try:
        result = run(plan, folder, kafka)
    except Exception:
        traceback.print_exc()
        result = Result(plan.seed)
        result.violations["run", "did not finish"].append("see above")
    print(
        f"seed {plan.seed:>3}  brokers {plan.brokers}  {'pooled' if plan.pooled else 'direct'}  "
        f"{result.faults.total():>4} faults  {result.events:>9,} events  "
        f"peak {result.peak_mb:>3} MB  {time.monotonic() - started:>4.0f} s  "
        f"{'FAILED' if result.violations else 'ok'}"
    )
    for name, peaks in result.peaks.items():
        if len(peaks) > 2:
            print(f"          {name}, peak by the minute: {peaks}")
    if result.violations:
        print(f"{result}\nThe logs are in {folder}. To repeat: make soak SEEDS={plan.seed}")
    else:
        shutil.rmtree(folder)
    return result


def main():
    parser = argparse.ArgumentParser("python -m tests.faults", description="Run the fault harness.")
    parser.add_argument("seeds", nargs="*", type=int, help="default: 1 to 20")
    chosen = parser.parse_args().seeds
    sys.stdout.reconfigure(line_buffering=True)

    results = []
    plans = sorted(map(soak_plan, chosen or SEEDS), key=attrgetter("brokers"))
    for brokers, group in itertools.groupby(plans, attrgetter("brokers")):
        with linked_kafka(brokers) as kafka:
            results += [run_and_report(plan, kafka) for plan in group]

    faults = sum((result.faults for result in results), Counter())
    events = sum(result.events for result in results)
    failed = [result.seed for result in results if result.violations]
    print()
    for fault, count in sorted(faults.items()):
        print(f"{count:>5}  {fault}")
    print(f"\n{len(results)} seeds, {faults.total():,} faults, {events:,} events.")
    if failed:
        sys.exit(f"Failed seeds: {' '.join(map(str, failed))}")
    if not chosen and (faults.total() < LEAST_FAULTS or events < LEAST_EVENTS):
        sys.exit(f"A full soak needs {LEAST_FAULTS:,} faults and {LEAST_EVENTS:,} events.")
    print("No violation.")


if __name__ == "__main__":
    main()
