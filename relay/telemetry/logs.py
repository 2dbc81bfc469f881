"""Log lines, readable or JSON, with repeats damped and secrets masked."""

import json
import logging
import re
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

__all__ = ["configure_logging"]

_BURST = 5
_FIRST_PAUSE = 60.0
_LONGEST_PAUSE = 900.0
_KINDS_REMEMBERED = 1_000
_SHORTEST_SECRET = 8  # Masking a shorter one would blank ordinary words.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def configure_logging(
    format: str = "text",
    level: str = "info",
    *,
    destinations: Collection[str] = (),
    secrets: Iterable[str] = (),
) -> None:
    """Sends every logger's output to standard error."""
    handler = logging.StreamHandler()
    handler.addFilter(Damper(destinations))
    handler.setFormatter((JsonFormatter if format == "json" else TextFormatter)(secrets))
    threshold = logging.getLevelNamesMapping()[level.upper()]
    # Libraries' debug and info lines can quote statements, URLs and bodies.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING), force=True)
    logging.getLogger("outbox").setLevel(threshold)
    logging.captureWarnings(True)


@dataclass(slots=True)
class _Run:
    """An unbroken run of one kind of message."""

    last_at: float
    shown: int = 0
    hidden: int = 0
    next_at: float = 0.0
    pause: float = _FIRST_PAUSE


class Damper(logging.Filter):
    """Shows the first few of a kind, then one at growing intervals with a count of the rest."""

    def __init__(self, destinations: Collection[str] = ()) -> None:
        super().__init__()
        self._destinations = frozenset(destinations)
        self._runs: OrderedDict[tuple[object, ...], _Run] = OrderedDict()
        self._lock = threading.Lock()

    def filter(self, record: logging.LogRecord) -> bool:
        arguments = record.args if isinstance(record.args, tuple) else ()
        named = (a for a in arguments if isinstance(a, str) and a in self._destinations)
        destination = record.__dict__.setdefault("destination", next(named, None))
        if record.levelno < logging.INFO:
            return True
        # Failures differ in their ids and reasons, so their template is what makes them alike.
        text = str(record.msg) if record.levelno >= logging.WARNING else record.getMessage()
        with self._lock:
            run = self._run((record.name, record.levelno, text, destination), record.created)
            if run.shown >= _BURST:
                if record.created < run.next_at:
                    run.hidden += 1
                    return False
                run.pause = min(run.pause * 2, _LONGEST_PAUSE)
            record.__dict__["suppressed"], run.hidden = run.hidden, 0
            run.shown += 1
            run.next_at = record.created + run.pause
            return True

    def _run(self, kind: tuple[object, ...], now: float) -> _Run:
        run = self._runs.pop(kind, None) or _Run(now)
        if now - run.last_at > _LONGEST_PAUSE:
            run = _Run(now, hidden=run.hidden)
        run.last_at = now
        self._runs[kind] = run
        if len(self._runs) > _KINDS_REMEMBERED:
            self._runs.popitem(last=False)
        return run


class _Formatter(logging.Formatter):
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        super().__init__()
        long_enough = {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET}
        self._secrets = sorted(long_enough, key=len, reverse=True)

    def _mask(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _fields(self, record: logging.LogRecord) -> dict[str, str]:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": self._mask(record.getMessage()),
        }
        if record.exc_info:
            fields["exception"] = self._mask(self.formatException(record.exc_info))
        return fields


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        extra = {name: getattr(record, name, None) for name in ("destination", "suppressed")}
        return json.dumps(self._fields(record) | {k: v for k, v in extra.items() if v}, default=str)


class TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields(record)
        line = f"{fields['time']} {record.levelname:<7} {fields['message'].rstrip()}"
        if suppressed := getattr(record, "suppressed", 0):
            line += f" ({suppressed:,} more like this were not shown)"
        lines = [line, *(f"    {part}" for part in fields.get("exception", "").splitlines())]
        # A destination's reply must not forge a line or steer the terminal.
        return "\n".join(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], part) for part in lines)
