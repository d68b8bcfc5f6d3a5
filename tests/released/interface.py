"""opkit's public interface as JSON-like values, to hold against that of a release."""

import argparse
import dataclasses
import importlib
import inspect

from opkit.cli import _parser

MODULES = [f"opkit{x}" for x in ("", ".jax", ".primitives", ".testing", ".torch", ".transformers")]


def parameters(function):
    """Each one's name, kind, and default if it has one."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # a constructor that Python itself provides
        return []
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [_shown(p.default)])] for p in found
    ]


def _shown(default):
    is_plain = default is None or isinstance(default, bool | int | float | str)
    return default if is_plain else type(default).__name__


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("opkit")]
    names = {name for base in ours for name in vars(base)}
    names |= {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return sorted(name for name in names if name == "__call__" or not name.startswith("_"))


def python_names():
    """Each public name and member, with its parameters if it can be called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[path := f"{module.__name__}.{name}"] = (
                parameters(value) if callable(value) else []
            )
            for member in _members(value) if inspect.isclass(value) else ():
                own = getattr(value, member, None)
                found[f"{path}.{member}"] = parameters(own) if callable(own) else []
    return found


def flags(parser=None, command="opkit"):
    """Each command with each of its flags."""
    for action in (parser or _parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from flags(child, f"{command} {name}")
        yield from (f"{command} {flag}" for flag in action.option_strings)
