"""A throwaway PgBouncer."""

import psycopg

from .ports import HOST, with_port
from .server import Server, find_program


class PgBouncer(Server):
    """PgBouncer in transaction mode before a `Postgres`. Keyword arguments are its settings."""

    _stop_signal = Server._crash_signal  # what SIGTERM does depends on the version

    def __init__(self, postgres, **settings):
        self._program = find_program("pgbouncer", "pgbouncer")
        super().__init__()
        self.url = self.route(postgres.url)
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "default_pool_size": 4,
            "max_client_conn": 200,
            # Consecutive transactions land on different backends, which is what breaks clients.
            "server_round_robin": 1,
        } | settings
        lines = [
            "[databases]",
            f"* = host={HOST} port={postgres.port} user=postgres",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in settings.items()),
        ]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def route(self, url):
        """Return the URL that reaches the same database through PgBouncer."""
        return with_port(url, self.port)

    def _command(self):
        return [self._program, "pgbouncer.ini"]

    def _is_ready(self):
        try:
            psycopg.connect(self.url).close()
        except psycopg.OperationalError:
            return False
        return True
