"""PgBouncer in transaction mode."""

import os
import shutil

import psycopg

from outbox.relay.demo.postgres import hand_over, unprivileged
from outbox.relay.demo.process import Child, Scratch, reserve_port
from tests.rig.network import listening, port_of, with_port
from tests.rig.wait import wait_until


class PgBouncer:
    """Pools every database of `target`, a server or a URL. `url` is that URL through the pool."""

    def __init__(self, target, **settings):
        self.port = reserve_port()
        self.url = self.through(target) if isinstance(target, str) else None
        self._target = target
        self._settings = settings

    def __enter__(self):
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "PgBouncer is not installed: run `make test`, which installs it"
        self._scratch = Scratch("pgbouncer")
        folder = self._scratch.path
        hand_over(folder)
        self._configure()
        command = [program, folder / "pgbouncer.ini"]
        self.process = Child(command, folder / "pgbouncer.log", cwd=folder, **unprivileged())
        wait_until(lambda: listening(self.port) or not self.process.running)
        assert self.process.running, self.process.log
        return self

    def __exit__(self, *_):
        self.process.kill()
        self._scratch.close()

    def through(self, url):
        return with_port(url, self.port)

    def repoint(self, target):
        """Send later transactions to another server. Clients stay connected."""
        self._target = target
        self._configure()
        console = f"postgresql://postgres@127.0.0.1:{self.port}/pgbouncer"
        with psycopg.connect(console, autocommit=True) as connection:
            connection.execute("RELOAD")

    def _configure(self):
        folder = self._scratch.path
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "pool_mode": "transaction",
            "auth_type": "trust",
            "auth_file": folder / "users.txt",
            "auth_user": "postgres",
            "admin_users": "postgres",
            "max_client_conn": 500,
            "server_login_retry": 0.2,
            # Handing out server connections in turn exposes any reliance on session state.
            "server_round_robin": 1,
            "log_connections": 0,
            "log_disconnections": 0,
        } | self._settings
        lines = ["[databases]", f"* = host=127.0.0.1 port={port_of(self._target)}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        for name, text in {"pgbouncer.ini": "\n".join(lines), "users.txt": '"postgres" ""'}.items():
            (folder / name).write_text(text + "\n")
            hand_over(folder / name)
