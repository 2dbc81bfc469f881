"""PostgreSQL clusters that tests can crash, copy, replicate and restore."""

import signal
import uuid
from contextlib import ExitStack

import psycopg
from psycopg.sql import SQL, Identifier, Literal

from outbox.relay.demo.postgres import ThrowawayPostgres, hand_over
from tests.rig.wait import wait_until

# A crash of the server leaves the kernel's cache whole, so only benchmarks need fsync.
SETTINGS = {"fsync": "off", "max_connections": 200, "max_prepared_transactions": 50}


class Postgres(ThrowawayPostgres):
    """`with Postgres(settings) as server`. Clusters made from it are closed with it.

    `tls` is a `Certificate`. `settings` may be changed before a restart.
    """

    def __init__(self, settings=None, *, tls=None):
        super().__init__(SETTINGS | (settings or {}))
        self._offspring = ExitStack()
        if tls:
            key_and_certificate = self.folder / "server.pem"
            key_and_certificate.write_bytes(tls.pem.read_bytes())
            key_and_certificate.chmod(0o600)
            hand_over(key_and_certificate)
            self.settings |= {
                "ssl": "on",
                "ssl_cert_file": key_and_certificate,
                "ssl_key_file": key_and_certificate,
            }

    def close(self):
        self._offspring.close()
        super().close()

    def stop(self):
        """Shut down cleanly."""
        self.process.send(signal.SIGINT)
        self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def execute(self, statement, parameters=None, *, database="postgres"):
        """Run one statement on a connection of its own, and return its rows."""
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else []

    def create_database(self, name=None, *, template="template0"):
        """Create a database, and return its URL."""
        name = name or f"test_{uuid.uuid4().hex[:12]}"
        create = SQL("CREATE DATABASE {} TEMPLATE {}")
        self.execute(create.format(Identifier(name), Identifier(template)))
        return self.url(name)

    def drop_database(self, url):
        name = database_name(url)
        prepared = self.execute("SELECT gid FROM pg_prepared_xacts WHERE database = %s", [name])
        for (gid,) in prepared:
            self.execute(SQL("ROLLBACK PREPARED {}").format(Literal(gid)), database=name)
        self.execute(SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(Identifier(name)))

    def standby(self, *, synchronous=False):
        """Return a running streaming standby. A synchronous one confirms every commit."""
        standby = self._sibling()
        name = f"standby_{standby.port}"
        source = f"--dbname={self.url()}?application_name={name}"
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        standby.run("pg_basebackup", source, *options, "--pgdata", standby.data)
        standby.start()
        if synchronous:
            self._replicate_synchronously_to(name)
        state = "SELECT state, sync_state FROM pg_stat_replication WHERE application_name = %s"
        ready = [("streaming", "sync" if synchronous else "async")]
        wait_until(lambda: self.execute(state, [name]), 60, matches=ready.__eq__)
        return standby

    def promote(self):
        self._replicate_synchronously_to("")
        assert self.execute("SELECT pg_promote()") == [(True,)]

    def cold_copy(self):
        """Stop, copy the files and start again. Return the copy, which is not started."""
        copy = self._sibling()
        self.stop()
        copy.run("/bin/cp", "-Rp", self.data, copy.data)
        self.start()
        return copy

    def restore_from(self, url):
        """Dump the database at `url` into a new one of the same name here, and return its URL."""
        dump = self.folder / "dump"
        restored = self.create_database(database_name(url))
        self.run("pg_dump", "--format=custom", "--file", dump, url)
        self.run("pg_restore", "--exit-on-error", "--dbname", restored, dump)
        return restored

    def _sibling(self):
        # TLS files live outside the data folder, and go when this cluster does.
        sibling = Postgres({k: v for k, v in self.settings.items() if not k.startswith("ssl")})
        self._offspring.callback(sibling.close)
        return sibling

    def _replicate_synchronously_to(self, name):
        self.execute(SQL("ALTER SYSTEM SET synchronous_standby_names = {}").format(Literal(name)))
        self.execute("SELECT pg_reload_conf()")


def database_name(url):
    return psycopg.conninfo.conninfo_to_dict(url)["dbname"]
