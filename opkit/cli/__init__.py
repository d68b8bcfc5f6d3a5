"""The `opkit` command. Each subcommand is a module with `add_parser` and `run`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .. import OpkitError, __version__, demo
from . import bench


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opkit", description="GPU operators that tune themselves."
    )
    parser.add_argument("--version", action="version", version=f"opkit {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    command = commands.add_parser("demo", help="run and check each operator once")
    command.set_defaults(run=lambda arguments: demo.run())
    bench.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except OpkitError as error:
        print(f"opkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
