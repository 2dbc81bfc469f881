"""Turns every expected failure into one line on stderr and an exit status."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from outbox.errors import ConfigError
from outbox.relay.cli.output import say
from outbox.relay.explain import explain

__all__ = ["one_line_errors"]


@contextmanager
def one_line_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        say(f"Error: {message}", err=True)
        sys.exit(2 if isinstance(error, ConfigError | UnicodeEncodeError) else 1)
