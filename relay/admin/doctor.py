"""Checks a whole installation, changing nothing and sending no event."""

import asyncio
from collections.abc import Iterable, Iterator
from pathlib import Path
from uuid import uuid4

import psycopg

from outbox.adapters import Finding
from outbox.database import connect
from outbox.errors import ConfigError, OutboxError
from outbox.migrations import require_current
from outbox.relay.admin import health
from outbox.relay.admin.health import Check
from outbox.relay.admin.status import StatusReader
from outbox.relay.config import Config, load_config
from outbox.relay.config_file import config_path, load_database
from outbox.relay.explain import explain
from outbox.relay.routes import check_routes

__all__ = ["Check", "diagnose"]

_DESTINATION_TIMEOUT = 45


def diagnose(
    config: Path | str | None = None,
    *,
    database_url: str | None = None,
    schema: str | None = None,
    long_open: float = health.LONG_OPEN_SECONDS,
) -> Iterator[Check]:
    """Goes on after a failure, as far as it can. Raises ConfigError if no database is named."""
    url, schema = load_database(config, database_url=database_url, schema=schema)
    loaded = None
    if (path := config_path(config)) is None:
        finding = "There is no outbox.toml here, so no destination was checked."
        yield Check("configuration", "warning", finding, "Pass --config, or run `outbox init`.")
    else:
        try:
            loaded = load_config(path, database_url=url, schema=schema)
        except ConfigError as error:
            yield Check("configuration", "error", "It cannot be loaded.", str(error))
        else:
            yield _check_config(loaded, path)
    yield from _unless_it_fails("database", _check_database(url, schema, loaded, long_open))
    if loaded:
        yield from asyncio.run(_check_destinations(loaded))


def _check_config(config: Config, path: Path) -> Check:
    if config.destinations:
        return Check("configuration", "ok", f"{path} is valid.")
    finding = f"{path} has no destination, so nothing will be sent."
    return Check("configuration", "warning", finding, "Add a [destinations.NAME] table.")


def _unless_it_fails(subject: str, checks: Iterable[Check]) -> Iterator[Check]:
    try:
        yield from checks
    except (OutboxError, psycopg.Error) as error:
        finding, _, remedy = (explain(error) or "").partition(". ")
        yield Check(subject, "error", f"{finding.rstrip('.')}.", remedy or None)


def _check_database(
    url: str, schema: str, config: Config | None, long_open: float
) -> Iterator[Check]:
    with connect(url) as connection:
        store = StatusReader(connection, schema)
        yield from health.check_server(store)
        yield from _unless_it_fails("schema", _check_tables(store, config, long_open))


def _check_tables(store: StatusReader, config: Config | None, long_open: float) -> Iterator[Check]:
    privileges = health.check_privileges(store)
    if privileges.result == "error":
        yield privileges
        return
    require_current(store.connection, store.schema)
    yield Check("schema", "ok", f"The tables in {store.schema} are up to date.")
    yield privileges
    yield from _unless_it_fails("sequence", health.check_sequence(store))
    yield from _unless_it_fails("writers", health.check_writers(store, long_open))
    if config:
        yield from _unless_it_fails("routes", _check_routes(store, config))
    yield from _unless_it_fails("relays", _check_progress(store, config))


def _check_routes(store: StatusReader, config: Config) -> Iterator[Check]:
    check_routes(store.connection, config)
    yield Check("routes", "ok", "A relay with this configuration may start.")


def _check_progress(store: StatusReader, config: Config | None) -> Iterator[Check]:
    status = store.status()
    if status.relays:
        yield Check("relays", "ok", f"{len(status.relays)} live.")
    else:
        yield Check("relays", "warning", "None is running.", "Start one with `outbox relay`.")
    if status.unrouted:
        finding = f"Events that no destination takes: {status.unrouted:,}."
        remedy = "Add their topic to a destination, or run `outbox discard --state unrouted`."
        yield Check("routes", "warning", finding, remedy)
    wanted = config.destinations.items() if config else ()
    known = {alias for name, settings in wanted for alias in (name, settings.renamed_from)}
    for name, destination in status.destinations.items():
        served = destination.relays or destination.paused or not status.relays
        if name not in known if config else not served:
            finding = "Abandoned: it is recorded but not configured, so its events are kept unsent."
            yield Check(name, "warning", finding, f"Configure it, or run `outbox forget {name}`.")
        if destination.paused:
            yield Check(name, "warning", "It is paused.", f"Run `outbox resume {name}`.")
        if destination.problem:
            finding = f"Its relay reports: {destination.problem}"
            yield Check(name, "warning", finding, "Fix that. The relay keeps trying by itself.")
        if destination.dead:
            finding = f"Dead deliveries: {destination.dead:,}."
            yield Check(name, "warning", finding, "Run `outbox retry` or `outbox discard`.")
        if destination.in_doubt:
            finding = f"Deliveries in doubt: {destination.in_doubt:,}."
            yield Check(name, "warning", finding, "Ask the provider, then run `outbox resolve`.")


async def _check_destinations(config: Config) -> list[Check]:
    found = await asyncio.gather(*(_ask_adapter(config, name) for name in config.destinations))
    checks = []
    for name, findings in zip(config.destinations, found, strict=True):
        checks += [Check(name, "error", each.problem, each.remedy) for each in findings]
        if not findings:
            checks.append(Check(name, "ok", "Its adapter found nothing wrong."))
    return checks


async def _ask_adapter(config: Config, name: str) -> list[Finding]:
    try:
        # A throwaway identity, so that nothing done here can fence a running relay's producer.
        adapter = config.adapter(name, uuid4())
        try:
            async with asyncio.timeout(_DESTINATION_TIMEOUT):
                await adapter.open()
                return await adapter.check()
        finally:
            await adapter.close()
    except TimeoutError:
        return [Finding("It did not answer in time.", "Check its address and the network.")]
    except Exception as error:
        # Only this package's messages are known to be free of secrets.
        reason = str(error) if isinstance(error, OutboxError) else type(error).__name__
        return [Finding(f"Its adapter failed: {reason}", f"Check [destinations.{name}].")]
