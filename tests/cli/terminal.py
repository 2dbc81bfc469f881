"""Runs `outbox` on a pseudo-terminal."""

import os
import pty
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress

from tests.rig.relays import OUTBOX, environment


@contextmanager
def on_terminal(*arguments, env):
    """Yields the process and a function for its output so far, which is whole on leaving."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, 80))
    variables = environment({"TERM": "xterm-256color", "PYTHONUTF8": "1"} | env)
    for name in ("NO_COLOR", "COLUMNS", "LINES"):
        variables.pop(name, None)
    process = subprocess.Popen(
        [*OUTBOX, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=variables
    )
    os.close(theirs)
    output = bytearray()

    def read():
        with suppress(OSError):  # Linux reports the end of a terminal as EIO.
            while chunk := os.read(ours, 65_536):
                output.extend(chunk)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield process, lambda: output.decode(errors="replace").replace("\r\n", "\n")
    finally:
        process.kill()
        process.wait()
        reader.join()
        os.close(ours)


def terminal_output(*arguments, env):
    with on_terminal(*arguments, env=env) as (process, output):
        status = process.wait(60)
    assert status == 0, output()
    return output()
