"""A throwaway PostgreSQL cluster on loopback, from the machine's own binaries."""

import os
import pwd
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from glob import glob
from pathlib import Path
from typing import Any, Self

import psycopg

from outbox.errors import OutboxError
from outbox.relay.demo.process import Child, Scratch, reserve_port

__all__ = ["PostgresError", "ThrowawayPostgres", "hand_over", "unprivileged"]

_START_TIMEOUT = 90
# Where Debian, Red Hat and Homebrew keep the server, off the PATH.
_INSTALLATIONS = (
    "/usr/lib/postgresql/*/bin/initdb",
    "/usr/pgsql-*/bin/initdb",
    "/opt/homebrew/opt/postgresql@*/bin/initdb",
    "/usr/local/opt/postgresql@*/bin/initdb",
)


class PostgresError(OutboxError):
    """The throwaway server could not be found or started."""


def find_binaries() -> Path:
    """Return the folder of `initdb`: OUTBOX_PG_BIN, else the PATH, else the newest installed."""
    if chosen := os.environ.get("OUTBOX_PG_BIN"):
        if not Path(chosen, "initdb").is_file():
            raise PostgresError(
                f"OUTBOX_PG_BIN is {chosen!r}, which holds no initdb. "
                "Set it to the bin folder of a PostgreSQL server, or unset it."
            )
        return Path(chosen).resolve()
    installed = (path for pattern in _INSTALLATIONS for path in glob(pattern))
    initdb = shutil.which("initdb") or max(installed, key=lambda p: (len(p), p), default=None)
    if initdb is None:
        raise PostgresError(
            "PostgreSQL's server programs are not installed. Install them "
            "(`apt-get install postgresql` or `brew install postgresql@17`), "
            "or set OUTBOX_PG_BIN to the folder that holds initdb."
        )
    return Path(initdb).resolve().parent


def unprivileged() -> dict[str, Any]:
    """Return the `subprocess` options for a server that refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def hand_over(path: Path) -> None:
    """Give `path` to the account that `unprivileged` runs servers as."""
    if account := unprivileged():
        os.chown(path, account["user"], account["group"])


class ThrowawayPostgres:
    """Entering creates and starts the cluster; leaving stops and deletes it."""

    def __init__(self, settings: Mapping[str, object] | None = None) -> None:
        self.binaries = find_binaries()
        self.settings = dict(settings or {})
        self.port = reserve_port()
        self._scratch = Scratch("postgres")
        self.folder = self._scratch.path
        self.data = self.folder / "data"
        self.process: Child | None = None
        hand_over(self.folder)

    def __enter__(self) -> Self:
        try:
            self.create()
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def url(self, database: str = "postgres", user: str = "postgres") -> str:
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def create(self) -> None:
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        self.run("initdb", *options, "--no-sync", self.data)

    def start(self) -> None:
        """Start the server, and return once it takes connections."""
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            **self.settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        self.process = Child(
            [self.binaries / "postgres", "-D", self.data, *options],
            self.folder / "postgres.log",
            fatal=signal.SIGQUIT,
            cwd=self.folder,
            **unprivileged(),
        )
        deadline = time.monotonic() + _START_TIMEOUT
        while psycopg.pq.PGconn.ping(self.url().encode()) != psycopg.pq.Ping.OK:
            if not self.process.running or time.monotonic() > deadline:
                raise PostgresError(f"PostgreSQL did not start:\n{self.process.log[-2000:]}")
            time.sleep(0.02)

    def crash(self) -> None:
        """End every server process with no checkpoint, losing WAL that is still in memory."""
        if self.process is not None:
            self.process.kill()

    def close(self) -> None:
        self.crash()
        self._scratch.close()

    def run(self, program: str, *arguments: str | Path) -> None:
        """Run one of PostgreSQL's programs as the cluster's owner."""
        try:
            subprocess.run(
                [self.binaries / program, *arguments],
                cwd=self.folder,
                check=True,
                capture_output=True,
                text=True,
                **unprivileged(),
            )
        except subprocess.CalledProcessError as error:
            raise PostgresError(f"{program} failed: {error.stderr.strip()}") from error
        except PermissionError as error:
            raise PostgresError(
                f"Cannot run {program}: {error}. PostgreSQL refuses root, so root runs it as "
                "`nobody`, who must be able to reach its programs and the temporary folder."
            ) from error
