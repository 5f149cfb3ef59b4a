"""PostgreSQL through psycopg 3."""

from asyncpool.drivers.psycopg.connector import PsycopgConnector

__all__ = ["PsycopgConnector"]
