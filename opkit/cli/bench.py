"""`opkit bench`: times opkit beside its peers."""

from __future__ import annotations

import argparse
import json
from typing import Any

from rich.console import Console

from ..backends.errors import ArgumentError, OpkitError
from ..bench import report
from . import problems

_MASK_ROWS = 8192


def _suite(name: str) -> str:
    if name not in report.SUITES:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(report.SUITES)}")
    return name


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time opkit beside its peers on an NVIDIA GPU")
    parser.set_defaults(run=run)
    names = ", ".join(report.SUITES)
    parser.add_argument("suites", nargs="*", type=_suite, help=f"any of {names} (default: all)")
    parser.add_argument("--device", type=int, default=0, help="the GPU's index (default: 0)")
    parser.add_argument(
        "--tuning",
        choices=("none", "partial", "full"),
        default="full",
        help="how much of each search space to time (default: full)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and move the tables to standard error"
    )
    problems.add_flags(parser)


def _jobs(arguments: argparse.Namespace) -> dict[str, report.Job]:
    if arguments.masks:
        masks = problems.masks(arguments)
        jobs = {name: report.Job(report.SUITES[name]) for name in arguments.suites}
        for m in arguments.m or [_MASK_ROWS]:
            jobs[f"masks, {m} rows"] = report.Job("sparse.masks", (masks, m, arguments.block))
        return jobs
    if not (shapes := problems.shapes(arguments)):
        return {name: report.Job(report.SUITES[name]) for name in arguments.suites or report.SUITES}
    dense = [name for name, path in report.SUITES.items() if path.startswith("dense.")]
    if others := [name for name in arguments.suites if name not in dense]:
        raise ArgumentError(f"the suite {others[0]} takes no shapes; {', '.join(dense)} do")
    return {name: report.Job(report.SUITES[name], (shapes,)) for name in arguments.suites or dense}


def run(arguments: argparse.Namespace) -> None:
    console = Console(stderr=arguments.json, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a file has no edge to wrap at
    jobs = _jobs(arguments)
    results = report.run(jobs, report.open_harness(arguments.device, arguments.tuning), console)
    if arguments.json:
        print(json.dumps(results, indent=1))
    if failures := results["failures"]:
        raise OpkitError(f"{len(failures)} of the cases failed, the first with: {failures[0]}")
