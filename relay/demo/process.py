"""Child processes, folders and ports that never outlive this process, however it ends."""

import random
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

__all__ = ["Child", "Scratch", "reserve_port"]

_reservations: list[socket.socket] = []


def reserve_port() -> int:
    """Return a loopback TCP port that stays free while its server restarts."""
    while True:
        # Below the ephemeral range, so that no outgoing connection takes it.
        address = ("127.0.0.1", random.SystemRandom().randrange(15000, 32000))
        # Holding the UDP port of the same number keeps other callers of this function away.
        marker = socket.socket(type=socket.SOCK_DGRAM)
        try:
            marker.bind(address)
            with socket.socket() as probe:
                probe.bind(address)
        except OSError:
            marker.close()
        else:
            _reservations.append(marker)
            return address[1]


class _LastWill:
    """A shell that runs `script` if this process dies, which closes the pipe that it reads."""

    def __init__(self, script: str, *arguments: str) -> None:
        self._shell = subprocess.Popen(
            ["sh", "-c", f"read -r _ || {{ {script}; }}", "sh", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def revoke(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate(b"\n")


class Scratch:
    """A temporary folder."""

    def __init__(self, name: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=f"outbox-{name}-"))
        # The pause lets servers stop writing first.
        self._will = _LastWill('sleep 2; rm -rf "$1"', str(self.path))

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._will.revoke()


class Child:
    """A process whose output is appended to `log`. `fatal` is the signal that ends it at once."""

    def __init__(
        self,
        command: Sequence[str | Path],
        log: Path,
        *,
        fatal: signal.Signals = signal.SIGKILL,
        **popen: Any,
    ) -> None:
        self._log = log
        self._fatal = fatal
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **popen,
            )
        self.pid = self._process.pid
        self._will = _LastWill(
            'kill -s "$1" "$2"; kill -s CONT "$2"', fatal.name.removeprefix("SIG"), str(self.pid)
        )

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def running(self) -> bool:
        if self._process.poll() is None:
            return True
        self._will.revoke()
        return False

    def send(self, number: signal.Signals) -> None:
        self._process.send_signal(number)

    def wait(self, timeout: float = 60) -> int:
        """Wait for the end, and return the exit status."""
        status = self._process.wait(timeout)
        self._will.revoke()
        return status

    def kill(self) -> None:
        self.send(self._fatal)
        self.send(signal.SIGCONT)
        self.wait()
