"""From an operator's name and the flags that describe problems to the operators themselves."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import inspect
import itertools
import json
import os
import sys
from typing import Any

from .. import BlockLayout, BlockSparseDot, Float32SimtMatmul, Gemm, Operator, XdlopsGemm
from ..backends.errors import ArgumentError
from . import problems

_BUILT_IN = {cls.__name__: cls for cls in (XdlopsGemm, Float32SimtMatmul, BlockSparseDot)}


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        parsed = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value
    return name, tuple(parsed) if isinstance(parsed, list) else parsed


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "operator",
        help=f"{', '.join(_BUILT_IN)}, or module:name of your own class, operator or list",
    )
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        dest="settings",
        metavar="NAME=VALUE",
        help="a field of the constructor, such as batch=8 or mode=dsd; repeat it for more values",
    )
    add(
        "--dtype",
        type=lambda name: ("dtype", name),
        action="append",
        dest="settings",
        metavar="DTYPE",
        help="short for --set dtype=DTYPE",
    )
    problems.add_flags(parser)


def _find(name: str) -> Any:
    module, colon, attribute = name.partition(":")
    if not colon:
        if name not in _BUILT_IN:
            known = ", ".join(_BUILT_IN)
            raise ArgumentError(f"operator: expected one of {known}, or module:name; got {name!r}")
        return _BUILT_IN[name]
    if os.getcwd() not in sys.path:  # as under `python -m opkit`
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(f"cannot load {name}: {error}") from None


def _problems(cls: type[Operator], arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Each problem's fields."""
    if issubclass(cls, BlockSparseDot):
        if not (arguments.m and (masks := problems.masks(arguments))):
            raise ArgumentError(f"{cls.__name__} needs -m, and --masks or else -n, -k, --density")
        layouts = [
            BlockLayout.from_mask(mask, problems.block(arguments)) for mask in masks.values()
        ]
        return [{"m": m, "layout": layout} for m in arguments.m for layout in layouts]
    if issubclass(cls, Gemm):
        problems.refuse(arguments, problems.MASK_FLAGS, f"is not for {cls.__name__}")
        if not (shapes := problems.shapes(arguments)):
            raise ArgumentError(f"{cls.__name__} needs -m, -n and -k, or --shapes")
        return [shape._asdict() for shape in shapes]
    problems.refuse(arguments, problems.FLAGS, f"is not for {cls.__name__}; use --set NAME=VALUE")
    return [{}]


def _instances(cls: type[Operator], arguments: argparse.Namespace) -> list[Operator]:
    values: dict[str, list[Any]] = {}
    for name, value in arguments.settings:
        values.setdefault(name, []).append(value)
    known = inspect.signature(cls).parameters
    if unknown := [name for name in values if name not in known]:
        raise ArgumentError(f"{cls.__name__} has no field {unknown[0]!r}: only {', '.join(known)}")
    choices = [dict(zip(values, c, strict=True)) for c in itertools.product(*values.values())]
    cases = [fields | choice for fields in _problems(cls, arguments) for choice in choices]
    for fields in cases:
        if issubclass(cls, BlockSparseDot) and fields.get("mode", "dds") == "dds":
            fields.setdefault("transpose", True)  # x @ W.T, as a linear layer has it
    try:
        return [cls(**fields) for fields in cases]
    except TypeError as error:
        raise ArgumentError(f"cannot make a {cls.__name__}: {error}") from None


def chosen(arguments: argparse.Namespace) -> list[Operator]:
    """The distinct operators that the command line describes."""
    found = _find(arguments.operator)
    if isinstance(found, type) and issubclass(found, Operator):
        return list(dict.fromkeys(_instances(found, arguments)))
    ops = list(found) if isinstance(found, list | tuple) else [found]
    if not (ops and all(isinstance(op, Operator) for op in ops)):
        raise ArgumentError(
            f"{arguments.operator}: expected an Operator, a subclass or a list, got {found!r:.60}"
        )
    if arguments.settings:
        raise ArgumentError(f"--set and --dtype need a class, and {arguments.operator} is none")
    problems.refuse(arguments, problems.FLAGS, f"needs a class, and {arguments.operator} is none")
    return list(dict.fromkeys(ops))


def label(op: Operator) -> str:
    """Its repr, less the fields that are at their defaults."""
    fields = ((f, getattr(op, f.name)) for f in dataclasses.fields(op) if f.repr)
    shown = (f"{f.name}={value}" for f, value in fields if repr(value) != repr(f.default))
    return f"{type(op).__name__}({', '.join(shown)})"
