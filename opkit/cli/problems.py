"""The flags and files that say which problems a command works on."""

from __future__ import annotations

import argparse
import itertools
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ..backends.errors import ArgumentError
from ..backends.spec import HostArray
from . import shape_file
from .shape_file import Shape


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "shapes", "(m, k) @ (k, n), from flags or from a file"
    ).add_argument
    add("-m", type=positive, nargs="+", help="rows of the result; every combination is taken")
    add("-n", type=positive, nargs="+", help="columns of the result")
    add("-k", type=positive, nargs="+", help="the inner size")
    add("--trans-a", action="store_true", help="a is stored as (k, m)")
    add("--trans-b", action="store_true", help="b is stored as (n, k), as a linear layer's is")
    add(
        "--shapes",
        type=Path,
        metavar="FILE.csv",
        help="columns m, n, k, and trans_a, trans_b if any",
    )
    add("--column-major", action="store_true", help="the shapes are in BLAS's terms: swap a and b")
    add = parser.add_argument_group("masks", "x @ W.T for each W, with -m rows of x").add_argument
    add("--masks", type=Path, metavar="FILE.npz", help="named masks of (outputs, inputs) blocks")
    add("--block", type=positive, default=32, help="the side of a block (default: 32)")


def refuse(arguments: argparse.Namespace, names: str, why: str) -> None:
    """A flag that would have no effect is an error."""
    for name in names.split():
        if getattr(arguments, name):
            raise ArgumentError(f"{'-' * min(len(name), 2)}{name.replace('_', '-')} {why}")


def shapes(arguments: argparse.Namespace) -> list[Shape]:
    """The distinct shapes that were asked for, if any."""
    sizes = arguments.m, arguments.n, arguments.k
    if arguments.shapes:
        refuse(arguments, "m n k trans_a trans_b", "cannot go with --shapes; make it a column")
        found, unread = shape_file.read(arguments.shapes)
        if unread:
            print(f"opkit: columns not read: {', '.join(map(repr, unread))}", file=sys.stderr)
    elif all(sizes):
        flags = arguments.trans_a, arguments.trans_b
        found = [Shape(m, n, k, *flags) for m, n, k in itertools.product(*sizes)]
    else:
        refuse(arguments, "m n k trans_a trans_b column_major", "needs all of -m, -n and -k")
        found = []
    return list(dict.fromkeys(map(Shape.swapped, found) if arguments.column_major else found))


def masks(arguments: argparse.Namespace) -> dict[str, HostArray]:
    refuse(arguments, "n k trans_a trans_b shapes column_major", "cannot go with --masks")
    path = arguments.masks
    try:
        with path.open("rb") as file:
            found = dict(np.lib.npyio.NpzFile(file))
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ArgumentError(f"{path}: expected masks saved by numpy.savez ({error})") from None
    if not found:
        raise ArgumentError(f"{path} holds no masks")
    for name, mask in found.items():
        if np.ndim(mask) != 2 or not mask.size or not np.isin(mask, (0, 1)).all():
            raise ArgumentError(
                f"{path}: {name!r} is no mask; expected a matrix with a 0 or 1 for each block"
            )
    return found
