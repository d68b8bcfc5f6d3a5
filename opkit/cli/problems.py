"""The flags and files that say which problems a command works on."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np

from .. import files
from ..backends.errors import ArgumentError
from ..backends.spec import HostArray
from . import shape_file
from .shape_file import Shape

MASK_FLAGS = "masks density block"
FLAGS = f"m n k trans_a trans_b shapes column_major {MASK_FLAGS}"

_BLOCK = 32


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0 and up to 1, got {text!r}")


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
    add("--density", type=_fraction, help="or a random W of (-n, -k) with this share of its blocks")
    add("--block", type=positive, help=f"the side of a block (default: {_BLOCK})")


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


def block(arguments: argparse.Namespace) -> int:
    return arguments.block or _BLOCK


def masks(arguments: argparse.Namespace) -> dict[str, HostArray]:
    """The masks that were asked for, if any, by name."""
    if not (arguments.masks or arguments.density):
        refuse(arguments, "block", "needs --masks or --density")
        return {}
    refuse(arguments, "trans_a trans_b shapes column_major", "is for dense matmuls, not for masks")
    if arguments.masks:
        refuse(arguments, "n k density", "cannot go with --masks")
        return _read_masks(arguments.masks)
    side, found = block(arguments), {}
    if not (arguments.n and arguments.k) or any(x % side for x in arguments.n + arguments.k):
        raise ArgumentError(f"--density needs -n and -k, as multiples of the block size {side}")
    for n, k in itertools.product(arguments.n, arguments.k):
        draws = np.random.default_rng(0).random((n // side, k // side))
        found[f"{n}x{k}, density {arguments.density}"] = draws < arguments.density
    return found


def _read_masks(path: Path) -> dict[str, HostArray]:
    try:
        with files.doing(f"read {path}"), path.open("rb") as file:
            found = dict(np.lib.npyio.NpzFile(file))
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
