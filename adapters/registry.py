"""Finds the adapter class that a destination's `type` names."""

from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from outbox.adapters.protocol import Adapter
from outbox.errors import ConfigError

__all__ = ["adapter_class"]

_BUILT_IN = {
    "api": "outbox.adapters.api:ApiAdapter",
    "kafka": "outbox.adapters.kafka:KafkaAdapter",
    "webhook": "outbox.adapters.webhook:WebhookAdapter",
}


def adapter_class(type_name: str) -> type[Adapter[Any]]:
    target = type_name if ":" in type_name else _BUILT_IN.get(type_name)
    if target is None:
        installed = {entry.name: entry.value for entry in entry_points(group="outbox.adapters")}
        if type_name not in installed:
            known = ", ".join(sorted(_BUILT_IN | installed))
            raise ConfigError(
                f"There is no destination type {type_name!r}. "
                f'Use one of {known}, or "package.module:Class".'
            )
        target = installed[type_name]
    try:
        found = resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The adapter {target} cannot be imported: {error}. "
            "Install its package, or put its folder on PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Adapter)):
        raise ConfigError(
            f"{target} is not an adapter. Make it a subclass of outbox.adapters.Adapter."
        )
    return found
