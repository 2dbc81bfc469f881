"""Programs that the deployment tests run: from PATH, or else fetched once into the user's cache.

`python -m tests.rig.tools helm promtool` fetches them ahead of the tests.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outbox-relay" / "tools"


def _run(*command, **options):
    subprocess.run(command, check=True, capture_output=True, text=True, **options)


def _from_conda_forge(package, folder):
    channel = ("--override-channels", "--channel", "conda-forge")
    _run("micromamba", "create", "--yes", "--prefix", folder, *channel, package)


def _from_go(package, folder):
    _run("go", "install", package, env=os.environ | {"GOBIN": str(folder / "bin")})


def _promtool_from_debian(folder):
    """Unpack the package rather than install it, which would need root and start a server."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "lists/partial").mkdir(parents=True)
        apt = ("apt-get", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}")
        _run(*apt, "update")
        try:
            _run(*apt, "download", "promtool", cwd=scratch)
        except subprocess.CalledProcessError:  # Before Debian 13 it came with the server.
            _run(*apt, "download", "prometheus", cwd=scratch)
        _run("dpkg-deb", "--extract", *Path(scratch).glob("*.deb"), scratch)
        (folder / "bin").mkdir(parents=True)
        shutil.copy(Path(scratch, "usr/bin/promtool"), folder / "bin")


SOURCES = {
    "helm": [
        partial(_from_conda_forge, "kubernetes-helm"),
        partial(_from_go, "helm.sh/helm/v4/cmd/helm@v4.3.2"),
    ],
    "promtool": [_promtool_from_debian, partial(_from_conda_forge, "prometheus")],
    "kube-apiserver": [partial(_from_conda_forge, "kubernetes-server")],
    "etcd": [partial(_from_conda_forge, "etcd")],
    "docker-compose": [partial(_from_conda_forge, "docker-compose")],
}


@cache
def tool(name):
    """Return the path of a program in `SOURCES`."""
    if found := shutil.which(name):
        return Path(found)
    CACHE.mkdir(parents=True, exist_ok=True)
    complete = CACHE / name / "complete"
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            _fetch(name, CACHE / name)
            complete.touch()
    return CACHE / name / "bin" / name


def _fetch(name, folder):
    print(f"Fetching {name}", file=sys.stderr)
    failures = []
    for source in SOURCES[name]:
        shutil.rmtree(folder, ignore_errors=True)
        try:
            return source(folder)
        except FileNotFoundError as error:
            failures.append(f"{error.filename} is not installed")
        except subprocess.CalledProcessError as error:
            failures.append(f"{error.cmd[0]} failed: {error.stderr[-1000:]}")
    raise RuntimeError("\n- ".join([f"Cannot fetch {name}. Put it on PATH. Tried:", *failures]))


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        tool(wanted)
