"""Finds the layers whose `.weight` a module's forward pass reads. A sparse layer has none.

It reads bytecode, which exists even where source does not, and needs no example input.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from torch import nn

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


@dataclass
class _Reads:
    owners: set[str] = field(default_factory=set)  # each `name` of a `….name.weight`
    indirect: bool = False  # whether it reads the weight of a variable, an item or a result


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _methods(cls: type, name: str) -> Iterator[FunctionType]:
    """Every definition, since one may call another through super()."""
    for base in cls.__mro__:
        found = None if base is nn.Module else vars(base).get(name)
        found = getattr(found, "fget", None) or getattr(found, "__func__", found)
        if isinstance(found := inspect.unwrap(found) if callable(found) else None, FunctionType):
            yield found


def _note(code: CodeType, reads: _Reads) -> None:
    reads.indirect |= "getattr" in code.co_names and "weight" in code.co_consts
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for before, step in itertools.pairwise(steps):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "weight":
            # One instruction may load two variables.
            owner = before.argval[-1] if "FAST_LOAD_FAST" in before.opname else before.argval
            if before.opname == "LOAD_ATTR":
                reads.owners.add(owner)
            elif owner != "self":
                reads.indirect = True


@functools.lru_cache(256)
def _reads_of(cls: type) -> _Reads:
    """Of `forward`, and of the methods and the functions of the same file that it reaches."""
    reads, seen, waiting = _Reads(), set(), [*_methods(cls, "forward")]
    while waiting:
        if (function := waiting.pop()) in seen:
            continue
        seen.add(function)
        for code in _nested(function.__code__):
            _note(code, reads)
            for name in code.co_names:
                waiting += _methods(cls, name)
                found = function.__globals__.get(name)
                if isinstance(found, FunctionType) and found.__module__ == function.__module__:
                    waiting.append(found)
    return reads


def reader_of(model: nn.Module, name: str) -> nn.Module | None:
    """The module above the layer called `name` that may read its weight, if any."""
    path, is_parent = name.split("."), True
    for depth in reversed(range(len(path))):
        module = model.get_submodule(".".join(path[:depth]))
        reads = _reads_of(type(module))  # type: ignore[arg-type]
        if path[-1] in reads.owners or (is_parent and reads.indirect):
            return module
        is_parent &= isinstance(module, _CONTAINERS)
    return None
