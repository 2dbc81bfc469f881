"""Durations and rates as people write them."""

import re

__all__ = ["parse_duration", "parse_rate"]

_SPELLINGS = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3_600: "h hr hrs hour hours",
    86_400: "d day days",
    604_800: "w week weeks",
}
_SECONDS = {unit: seconds for seconds, units in _SPELLINGS.items() for unit in units.split()}
_NUMBER = r"\d{1,12}(?:\.\d+)?"
_PART = re.compile(rf"({_NUMBER})\s*([A-Za-z]+)\s*")


def parse_duration(value: object) -> float:
    """Seconds in "90s", "1h30m" or "7 days". A bare number is refused: its unit is a guess."""
    text = str(value).strip()
    parts = _PART.findall(text)
    # "1M" could be a minute or a month.
    known = all(unit.lower() in _SECONDS and unit != "M" for _, unit in parts)
    if not parts or not known or _PART.sub("", text):
        raise ValueError(
            f"{text!r} is not a duration: write a number and a unit (ms, s, m, h, d or w), "
            'such as "15s" or "7d"'
        )
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts)


def parse_rate(value: object) -> float:
    """Events a second in "100/s", "600/min" or "10/5s"."""
    count, _, period = (part.strip() for part in str(value).partition("/"))
    try:
        if re.fullmatch(_NUMBER, count):
            return float(count) / parse_duration(period if period[:1].isdigit() else f"1{period}")
    except (ValueError, ZeroDivisionError):
        pass
    raise ValueError(f'{value!r} is not a rate: write a count and a period, such as "100/s"')
