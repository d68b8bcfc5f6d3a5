"""The `opkit` command."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence

from rich.console import Console

from . import OpkitError, __version__, demo
from .bench import report


def _suite(name: str) -> str:
    if name not in report.SUITES:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(report.SUITES)}")
    return name


def _bench(arguments: argparse.Namespace) -> None:
    suites = arguments.suites or report.SUITES
    console = Console(stderr=arguments.json)
    results = report.run(suites, arguments.device, arguments.tuning, console)
    if arguments.json:
        print(json.dumps(results, indent=1))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opkit", description="GPU operators that tune themselves."
    )
    parser.add_argument("--version", action="version", version=f"opkit {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    command = commands.add_parser("demo", help="run and check each operator once")
    command.set_defaults(run=lambda arguments: demo.run())

    command = commands.add_parser("bench", help="time opkit beside its peers on an NVIDIA GPU")
    command.set_defaults(run=_bench)
    names = ", ".join(report.SUITES)
    command.add_argument("suites", nargs="*", type=_suite, help=f"any of {names} (default: all)")
    command.add_argument("--device", type=int, default=0, help="the GPU's index (default: 0)")
    command.add_argument(
        "--tuning",
        choices=("none", "partial", "full"),
        default="full",
        help="how much of each search space to time (default: full)",
    )
    command.add_argument(
        "--json", action="store_true", help="print JSON, and move the tables to standard error"
    )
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
