"""What the Dockerfile would build, made without Docker by running its steps in a clean folder."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.rig.docs import ROOT
from tests.rig.relays import environment

_BASE_PYTHON = Path(sys.executable).resolve()
_IN_USE = ["outbox.relay.cli", "outbox.relay.process", "outbox.adapters.kafka", "alembic.command"]
INSTRUCTIONS = [
    line.split(maxsplit=1)
    for line in re.sub(r"\\\n", "", (ROOT / "Dockerfile").read_text()).splitlines()
    if line and not line.startswith("#")
]


def instruction(name):
    return next(text for found, text in reversed(INSTRUCTIONS) if found == name)


@dataclass
class Image:
    environment: dict
    entrypoint: list
    may_switch_user: bool = False

    @classmethod
    def of_this_checkout(cls):
        """A quick stand-in: the test run's own environment and user."""
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
        return cls(environment({"PATH": path}), ["outbox"])

    @classmethod
    def build(cls, root):
        """Run the build stage under `root`, then delete everything that the last stage leaves."""
        root.chmod(0o755)
        user = int(instruction("USER").partition(":")[0])
        python = _python_for(user, root / "python") if os.getuid() == 0 else _BASE_PYTHON
        libraries = {"LD_LIBRARY_PATH": str(python.parents[1] / "lib")}
        source = root / instruction("WORKDIR").lstrip("/")
        _copy_context(source)
        installed = instruction("COPY").split()[-1]

        def relocate(text):
            return text.replace(installed, f"{root}{installed}")

        clean = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "VIRTUAL_ENV"))}
        # Compiling every module is most of an install, so only those in use are compiled, below.
        clean["PIP_NO_COMPILE"] = "false"  # pip reads its negative options this way round.
        for name, command in INSTRUCTIONS:
            if name == "RUN":
                command = re.sub(r"^python ", f"{python} ", relocate(command))
                options = {"cwd": source, "env": clean | libraries, "umask": 0o022}
                step = subprocess.run(command, shell=True, capture_output=True, **options)
                assert step.returncode == 0, f"{command}\n{step.stderr.decode()}"
        shutil.rmtree(source)
        variables = relocate(instruction("ENV")).replace("$PATH", os.defpath).split()
        variables = dict(pair.split("=") for pair in variables) | libraries
        warm_up = ["python", "-c", f"import {', '.join(_IN_USE)}"]
        subprocess.run(warm_up, env=variables, cwd=root, umask=0o022, check=True)
        return cls(variables, json.loads(instruction("ENTRYPOINT")), os.getuid() == 0)


def _python_for(user, folder):
    """Return this interpreter, or a copy of it if it lies where `user` cannot read."""
    try:
        subprocess.run([_BASE_PYTHON, "-c", ""], user=user, group=user, extra_groups=[], check=True)
    except (PermissionError, subprocess.CalledProcessError):
        unused = shutil.ignore_patterns("site-packages", "test", "*.a", "*.opt-?.pyc")
        shutil.copytree(Path(sys.base_prefix, "lib"), folder / "lib", symlinks=True, ignore=unused)
        (folder / "bin").mkdir()
        return Path(shutil.copy(_BASE_PYTHON, folder / "bin"))
    return _BASE_PYTHON


def _copy_context(folder):
    folder.mkdir()
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!") and (path := ROOT / line[1:]).is_dir():
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(path, folder / path.name, symlinks=True, ignore=caches)
        elif line.startswith("!"):
            shutil.copy(path, folder)
