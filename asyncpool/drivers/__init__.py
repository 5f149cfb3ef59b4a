"""One connector for each driver. None is imported until a URL asks for it."""

import importlib
from typing import Any

from asyncpool.base.connector import Connector
from asyncpool.base.errors import ConfigError
from asyncpool.drivers.urls import clean_url, scheme_of

_POSTGRES = ("postgresql", "postgres", "postgis")
# Driver: its connector, what to install, and its schemes.
_DRIVERS = {
    "asyncpg": (
        "AsyncpgConnector",
        "asyncpg",
        (*_POSTGRES, *(f"{name}+asyncpg" for name in _POSTGRES)),
    ),
    "aiosqlite": (
        "AiosqliteConnector",
        "aiosqlite",
        ("sqlite", "sqlite3", "sqlite+aiosqlite", "file"),
    ),
    "psycopg": (
        "PsycopgConnector",
        "psycopg[binary]",
        tuple(f"{name}+psycopg{suffix}" for name in _POSTGRES for suffix in ("", "_async")),
    ),
    "asyncmy": (
        "AsyncmyConnector",
        "asyncmy",
        ("mysql", "mariadb", "mysql+asyncmy", "mariadb+asyncmy"),
    ),
}


def connector_for(url: object) -> Connector[Any]:
    """Make the connector that a URL's scheme names."""
    text = clean_url(url)
    scheme = scheme_of(text)
    for driver, (class_name, requirement, schemes) in _DRIVERS.items():
        if scheme in schemes:
            try:
                importlib.import_module(driver)
            except ImportError as error:
                raise ConfigError(
                    f"{scheme}:// needs the {driver} driver: pip install '{requirement}'"
                ) from error
            module = importlib.import_module(f"{__name__}.{driver}")
            connector: Connector[Any] = getattr(module, class_name)(text)
            return connector
    known = ", ".join(f"{schemes[0]}://" for _, _, schemes in _DRIVERS.values())
    raise ConfigError(f"no driver for {scheme}://; use one of {known}, or pass a Connector")


def driver_of(connector: object) -> str | None:
    """The driver behind one of our connectors or a subclass, told without importing any other."""
    for kind in type(connector).__mro__:
        package, _, driver = kind.__module__.removesuffix(".connector").rpartition(".")
        if package == __name__:
            return driver
    return None
