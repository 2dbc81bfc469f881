"""Imports the application's own code, for the commands that run or inspect it."""

import importlib
import os
import sys
from types import ModuleType

from outbox.errors import ConfigError

__all__ = ["import_application"]


def import_application(module: str) -> ModuleType:
    if module.endswith(".py") or not all(part.isidentifier() for part in module.split(".")):
        raise ConfigError(f"Name a module, such as shop.tasks for shop/tasks.py; got {module!r}.")
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"There is no module {module!r}. Run this from its folder, or set PYTHONPATH."
        ) from None
