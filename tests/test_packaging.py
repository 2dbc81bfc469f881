"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.rig.relays import ROOT, environment

FOLDERS = ["outbox", "adapters", "migrations", "relay", "schemas"]
# The tests' own setuptools builds the package, so that nothing is downloaded.
PIP_INSTALL = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]


def run(*command, cwd):
    outside = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=outside, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def tracked(repository, *paths):
    return run("git", "ls-files", "-z", *paths, cwd=repository).split("\0")[:-1]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree as it is, committed or not."""
    copy = tmp_path_factory.mktemp("repository")
    run("git", "init", cwd=copy)
    for name in [*FOLDERS, "pyproject.toml", "README.md", ".gitignore"]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, copy / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run("git", "add", "--all", cwd=copy)
    run("git", *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Copy", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built by way of the source distribution, which must therefore be whole too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_exactly_the_tracked_source(repository, wheel):
    expected = {
        name if name.startswith("outbox/") else f"outbox/{name}"
        for name in tracked(repository, *FOLDERS)
        if not (repository / name).is_symlink()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_an_installed_copy_adds_one_name_and_runs_the_demo(source, request, tmp_path):
    path = request.getfixturevalue(source)
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    # A listed folder's own .pth files are not read, so this lends the dependencies alone.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin" / "python"

    requirement = path if source == "wheel" else f"git+{path.as_uri()}"
    run(python, "-m", "pip", *PIP_INSTALL, "--ignore-installed", requirement, cwd=tmp_path)

    added = {name for name in os.listdir(site) if not name.endswith(".dist-info")}
    assert added == {"dependencies.pth", "outbox"}
    where = run(python, "-c", "import outbox.relay; print(outbox.relay.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(site)
    assert "Nothing was lost" in run(home / "bin" / "outbox", "demo", cwd=tmp_path)
