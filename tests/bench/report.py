"""Markdown tables and an SVG chart from saved results.

python -m tests.bench.report [FILE...] [--chart NAME PATH]
"""

import argparse
import json
import statistics
from collections import defaultdict
from html import escape
from pathlib import Path

RESULTS = Path(__file__).with_name("results")
BROKERS = {"real": "Apache Kafka", "mock": "librdkafka's mock broker"}


def figure(value):
    """Three significant digits, or a small whole number as it is."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{round(rounded, 4):g}"


def _rows(record):
    """Return each row's values over the runs, by heading, and each row's notes."""
    values, notes = defaultdict(lambda: defaultdict(list)), defaultdict(dict)
    for result in record["results"]:
        for heading, value in result["figures"].items():
            values[result["row"]][heading].append(value)
        if result["note"]:
            notes[result["row"]][result["note"]] = None
    return values, notes


def markdown(record):
    values, notes = _rows(record)
    headings = list(dict.fromkeys(heading for row in values.values() for heading in row))
    lines = [f"### {record['title']}", ""]
    if not headings:
        return "\n".join([*lines, "Nothing ran.", ""])
    lines += [
        _line("", headings[0], "Range", *headings[1:]),
        "|---|" + "--:|" * (len(headings) + 1),
    ]
    for name, row in values.items():
        cells = [figure(statistics.median(row[each])) if each in row else "" for each in headings]
        runs = row.get(headings[0], [])
        spread = f"{figure(min(runs))} to {figure(max(runs))}" if len(runs) > 1 else ""
        lines.append(_line(name, cells[0], spread, *cells[1:]))
    lines += ["", *(f"- {name}: {' / '.join(texts)}." for name, texts in notes.items())]
    runs = record["runs"]
    lines += [
        *[""] * bool(notes),
        f"{f'Medians of {runs} runs' if runs > 1 else 'One run'} of `{record['command']}`"
        f" on {record['machine']}, with {BROKERS[record['broker']]} wherever one is needed."
        + " Tiny inputs: the figures mean nothing."
        * record["quick"],
        "",
    ]
    return "\n".join(lines)


def _line(*cells):
    return f"| {' | '.join(cells)} |"


def chart(record):
    """A bar for each row's first figure, with a line across its range."""
    values, _ = _rows(record)
    heading = next(iter(record["results"][0]["figures"]))
    runs = {name: row[heading] for name, row in values.items() if heading in row}
    scale = 440 / max(map(max, runs.values()))
    left, height = 240, 56 + 30 * len(runs)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" role="img"'
        ' font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="760" height="{height}" fill="#fff"/>',
        f'<text x="12" y="24" font-weight="bold">{escape(record["title"])}:'
        f" {escape(heading.lower())}</text>",
    ]
    ranked = sorted(runs.items(), key=lambda entry: -statistics.median(entry[1]))
    for number, (name, each) in enumerate(ranked):
        top, median = 44 + 30 * number, statistics.median(each)
        low, high = left + min(each) * scale, left + max(each) * scale
        colour = "#0969da" if name.startswith("outbox-relay") else "#afb8c1"
        parts += [
            f'<text x="{left - 8}" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
            f'<path d="M{left} {top}h{median * scale:.1f}v20H{left}z" fill="{colour}"/>',
            f'<path d="M{low:.1f} {top + 10}H{high:.1f}" stroke="#1f2328"/>',
            f'<text x="{high + 6:.1f}" y="{top + 15}">{figure(median)}</text>',
        ]
    return "\n".join([*parts, "</svg>", ""])


def latest():
    """The last full-size record of each benchmark on each broker."""
    records = (json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json")))
    return list({(r["name"], r["broker"]): r for r in records if not r["quick"]}.values())


def main():
    parser = argparse.ArgumentParser("python -m tests.bench.report")
    parser.add_argument("files", nargs="*", type=Path, help="default: the latest of each")
    parser.add_argument("--chart", nargs=2, metavar=("NAME", "PATH"), help="write an SVG too")
    arguments = parser.parse_args()
    records = [json.loads(path.read_text()) for path in arguments.files] or latest()
    print("\n".join(map(markdown, records)))
    if arguments.chart:
        name, path = arguments.chart
        if not (named := [record for record in records if record["name"] == name]):
            parser.error(f"there are no results of {name}: run it first")
        Path(path).write_text(chart(max(named, key=lambda record: record["broker"] == "real")))


if __name__ == "__main__":
    main()
