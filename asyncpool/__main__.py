"""The command line: `python -m asyncpool check [URL]`."""

import argparse
import asyncio
import os
import re
import sys
from typing import NoReturn

from asyncpool.base.errors import ConfigError
from asyncpool.base.events import describe
from asyncpool.base.parsing import parse_seconds
from asyncpool.cli.check import check

_HEADING_WIDTH = 14


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse goes on to quote what it could not place, which may hold a password.
        super().error(re.split(r"(?<=arguments):|(?<=choice):|(?<=option):| ['\"]", message)[0])


def seconds(text: str) -> float:
    """Read a time of more than zero. argparse puts this name in its error."""
    limit = parse_seconds("timeout", text)
    if not limit:
        raise ValueError
    return limit


def main() -> int:
    """Run the command. The status is 1 if the database cannot be used, and 2 for bad input."""
    parser = _Parser("python -m asyncpool")
    summary = "Connect to a database as a pool would, and report what matters to one."
    command = parser.add_subparsers(required=True).add_parser(
        "check", help=summary, description=summary
    )
    command.add_argument(
        "url", nargs="?", metavar="URL", help="default: DATABASE_URL, with any ASYNCPOOL_ options"
    )
    command.add_argument(
        "--timeout", type=seconds, default=10, metavar="SECONDS", help="default: %(default)s"
    )
    command.add_argument(
        "--replica", action="append", default=[], metavar="URL", help="a standby; may be repeated"
    )
    arguments = parser.parse_args()
    try:
        report = asyncio.new_event_loop().run_until_complete(
            check(arguments.url, arguments.timeout, arguments.replica)
        )
    except ConfigError as error:
        print(f"check failed: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        each_host = getattr(error, "__notes__", ())
        print(f"check failed: {describe(error)}", *each_host, sep="\n  ", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    for heading, text in report.items():
        print(heading.ljust(_HEADING_WIDTH) + text.replace("\n", "\n" + " " * _HEADING_WIDTH))
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # an ordinary exit would wait for a name lookup that is stuck in its thread
