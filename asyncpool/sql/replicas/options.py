"""From the `replicas` option to a connector and a configuration for each replica."""

from __future__ import annotations

from typing import Any

from asyncpool.base.config import Config
from asyncpool.base.connector import Connector
from asyncpool.base.errors import ConfigError
from asyncpool.drivers import connector_for, driver_of
from asyncpool.drivers.urls import clean_url, scheme_of

_DRIVERS = ("asyncpg", "psycopg")


def replica_connectors(primary: Connector[Any], config: Config) -> list[Connector[Any]]:
    """Make and configure the connectors, or raise `ConfigError`."""
    driver = driver_of(primary)
    if driver not in _DRIVERS:
        raise ConfigError(
            "replicas works on PostgreSQL only, through asyncpg or psycopg; this pool uses "
            f"{driver or type(primary).__name__}"
        )
    connectors = []
    for number, target in enumerate(config.replicas, 1):
        try:
            connector = target if isinstance(target, Connector) else _connector_for(target, driver)
            if driver_of(connector) != driver:
                theirs = driver_of(connector) or type(connector).__name__
                raise ConfigError(f"it must use the primary's driver, {driver}, not {theirs}")
            connector.configure(replica_config(config, connector, number))
        except ConfigError as error:
            raise ConfigError(f"replicas, number {number}: {error}") from None
        connectors.append(connector)
    return connectors


def replica_config(config: Config, connector: Connector[Any], number: int) -> Config:
    """The primary's options, under those of the replica's own URL. No URL goes into the name."""
    own = {"name": f"{config.name}/replica-{number}", "replicas": (), "open_timeout": None}
    return config.changed({**connector.pool_options, **own})


def _connector_for(target: object, driver: str) -> Connector[Any]:
    """A URL that names no driver gets the primary's."""
    url = clean_url(target)
    scheme = scheme_of(url)
    is_plain = scheme.startswith("postg") and "+" not in scheme
    return connector_for(f"{scheme}+{driver}{url[len(scheme) :]}" if is_plain else url)
