"""Runs benchmarks on throwaway servers, saves the results and prints their tables."""

import argparse
import dataclasses
import json
import shlex
import sys
import traceback
from datetime import UTC, datetime

from tests.bench import report
from tests.bench.registry import benchmarks
from tests.bench.servers import Bench, describe_machine


def parse_arguments(known):
    listing = "\n".join(
        f"  {each.name}{'' if each.by_default else ' (only when named)'}: {each.title}"
        for each in known.values()
    )
    parser = argparse.ArgumentParser(
        "python -m tests.bench",
        description=__doc__,
        epilog=f"benchmarks:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--quick", action="store_true", help="tiny inputs, to see that it works")
    parser.add_argument("--runs", type=int, help="rounds of each (default: 3, or 1 with --quick)")
    parser.add_argument("--broker", choices=["real", "mock"], default="real")
    parser.add_argument(
        "--only", action="append", default=[], metavar="TEXT", help="rows with this in their name"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]}: choose from {', '.join(known)}")
    return arguments


def run(chosen, bench, machine):
    """Save after every result, so that an interrupted run keeps what it has."""
    started = datetime.now(UTC)
    path = report.RESULTS / f"{started:%Y%m%dT%H%M%S}-{chosen.name}-{bench.broker}.json"
    record = {
        "name": chosen.name,
        "title": chosen.title,
        "broker": bench.broker,
        "quick": bench.quick,
        "runs": bench.runs,
        "command": f"python -m tests.bench {shlex.join(sys.argv[1:])}".strip(),
        "machine": machine,
        "results": [],
    }
    for number in range(1, bench.runs + 1):
        for result in chosen.run(bench):
            shown = ", ".join(f"{k} {report.figure(v)}" for k, v in result.figures.items())
            print(f"{chosen.name} {number}/{bench.runs}, {result.row}: {shown}", file=sys.stderr)
            record["results"].append(dataclasses.asdict(result))
            path.write_text(json.dumps(record, indent=1))
    print(report.markdown(record), flush=True)


def main():
    known = benchmarks()
    arguments = parse_arguments(known)
    names = arguments.names or [name for name, each in known.items() if each.by_default]
    runs = arguments.runs or (1 if arguments.quick else 3)
    report.RESULTS.mkdir(exist_ok=True)
    failed = []
    with Bench(arguments.broker, quick=arguments.quick, only=arguments.only, runs=runs) as bench:
        machine = describe_machine(bench)
        for name in names:
            try:
                run(known[name], bench, machine)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            bench.drop_templates()
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


main()
