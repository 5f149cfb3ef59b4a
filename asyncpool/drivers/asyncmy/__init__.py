"""MySQL and MariaDB through asyncmy."""

from asyncpool.drivers.asyncmy.connector import AsyncmyConnector

__all__ = ["AsyncmyConnector"]
