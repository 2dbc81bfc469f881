"""The `outbox` command and its relays, as processes."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import tomli_w

from outbox.relay.demo.process import Child
from tests.rig.wait import wait_until

ROOT = Path(__file__).parents[2]
OUTBOX = (sys.executable, "-m", "outbox")


def environment(extra=None):
    """Return an environment that runs this checkout, without the developer's own settings."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OUTBOX_", "OTEL_"))}
    chosen = {k: v for k, v in os.environ.items() if k == "OUTBOX_PG_BIN"}
    return inherited | chosen | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | (extra or {})


def cli(*arguments, env=None, input="", cwd=None, timeout=120, check=False):
    """Run `outbox ARGUMENTS`, and return its `CompletedProcess`, with text output."""
    result = subprocess.run(
        [*OUTBOX, *map(str, arguments)],
        env=environment(env),
        input=input,
        cwd=cwd,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
    assert not (check and result.returncode), f"{arguments}:\n{result.stdout}{result.stderr}"
    return result


class Relay(Child):
    """Also has `pid`, `running`, `log`, `send(signal)`, `wait(timeout)` and `kill()`."""

    def term(self, timeout=60):
        """Send SIGTERM, and return the exit status."""
        self.send(signal.SIGTERM)
        return self.wait(timeout)

    def pause(self):
        self.send(signal.SIGSTOP)

    def resume(self):
        self.send(signal.SIGCONT)

    def wait_for_log(self, text, timeout=30):
        wait_until(lambda: self.log, timeout, matches=lambda log: text in log, what=repr(text))


class Relays:
    """Starts relays, keeping their files in `folder`, and kills those left at the end."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._numbers = itertools.count(1)
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for relay in self.started:
            relay.kill()

    def write_config(self, config):
        """Write a dict as an outbox.toml, and return its path."""
        path = self._folder / f"outbox-{next(self._numbers)}.toml"
        path.write_text(tomli_w.dumps(config))
        return path

    def start(self, config, *arguments, env=None, command=OUTBOX):
        """Start `outbox relay` on `config`, a dict or a path, and return at once."""
        path = self.write_config(config) if isinstance(config, dict) else config
        relay = Relay(
            [*command, "relay", "--config", path, *arguments],
            self._folder / f"relay-{len(self.started) + 1}.log",
            env=environment(env),
            cwd=self._folder,
        )
        self.started.append(relay)
        return relay

    def drain(self, config, *, timeout=90, env=None):
        """Run `outbox relay --drain`, which must exit 0, and return the finished relay."""
        relay = self.start(config, "--drain", env=env)
        status = relay.wait(timeout)
        assert status == 0, f"The relay exited with {status}:\n{relay.log[-4000:]}"
        return relay

    def logs(self, tail=6000):
        return "\n".join(
            f"--- relay {number} (pid {relay.pid})\n{relay.log[-tail:]}"
            for number, relay in enumerate(self.started, 1)
        )
