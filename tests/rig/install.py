"""Installs the servers that are missing, where it can, and names those that remain."""

import os
import shutil
import subprocess

from .mariadb import ORACLE_BUILD, find_oracle_mysql
from .postgres import PGVECTOR_BUILD, find_postgres, find_postgres_with_pgvector
from .server import MissingServer, find_program

_DEBIAN_PACKAGES = {
    "postgresql": find_postgres,
    "pgbouncer": lambda: find_program("pgbouncer", "pgbouncer"),
    "mariadb-server": lambda: find_program("mariadbd", "mariadb-server"),
}


def _complaint(find):
    try:
        find()
    except MissingServer as missing:
        return str(missing)
    return None


def _apt_install(*packages):
    # Never by sudo: installing a server also starts it, which is for the machine's owner to choose.
    if os.geteuid() == 0 and shutil.which("apt-get"):
        environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for command in (["update"], ["install", "--yes", "--no-install-recommends", *packages]):
            subprocess.run(["apt-get", "-qq", *command], env=environment)


def _conda_install(prefix, *packages):
    if shutil.which("micromamba"):
        options = ["--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, *packages])


def _install_pgvector():
    package = f"postgresql-{find_postgres().parent.name}-pgvector"
    if shutil.which("apt-cache") and subprocess.check_output(["apt-cache", "policy", package]):
        _apt_install(package)
    # Debian has the package from release 13 on. Before that, a second PostgreSQL has to do.
    if _complaint(find_postgres_with_pgvector):
        _conda_install(PGVECTOR_BUILD, "postgresql", "pgvector")


def main():
    """Install what is missing, and print what still is."""
    if missing := [package for package, find in _DEBIAN_PACKAGES.items() if _complaint(find)]:
        _apt_install(*missing)
    if not _complaint(find_postgres) and _complaint(find_postgres_with_pgvector):
        _install_pgvector()
    if _complaint(find_oracle_mysql):
        _conda_install(ORACLE_BUILD, "mysql-server=8.4")
    for find in [*_DEBIAN_PACKAGES.values(), find_postgres_with_pgvector, find_oracle_mysql]:
        if complaint := _complaint(find):
            print(complaint)


if __name__ == "__main__":
    main()
