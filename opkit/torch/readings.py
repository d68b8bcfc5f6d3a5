"""Finds the products of the layout that three tensors hold, and rarely waits for the device.

A reading of the tensors holds until one of their version counters moves. It belongs to their
memory and not to a layer, so a graph that has only the tensors finds it too.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends.common.errors import ArgumentError, ArgumentTypeError
from . import distributed, state
from .buffers import is_watched
from .products import Products, products_of


@dataclass(slots=True)
class _Reading:
    versions: tuple[int, ...] | None
    products: Products
    # Set by a call. Until then the tensors are read anew, to find writes that no counter sees.
    is_settled: bool


_readings: dict[Hashable, _Reading] = {}


def _identify(tensors: Sequence[Tensor]) -> tuple[Hashable, tuple[int, ...] | None]:
    """Where the tensors lie, and how often they have been written."""
    header, indptr, indices = tensors
    place = id(header.untyped_storage()), header.data_ptr(), indptr.data_ptr(), indices.data_ptr()
    try:
        return place, (header._version, indptr._version, indices._version)
    except RuntimeError:  # inference tensors count nothing
        return place, None


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch._C._cuda_isCurrentStreamCapturing()


def remember(tensors: Sequence[Tensor], products: Products, is_settled: bool = False) -> None:
    """Notes that `tensors` now hold the layout of `products`."""
    place, versions = _identify(tensors)
    if old := _readings.get(place):
        old.is_settled = False  # a header may still have it
    else:
        for tensor in tensors:
            weakref.finalize(tensor.untyped_storage(), _readings.pop, place, None)
    _readings[place] = _Reading(versions, products, is_settled)


def doubt(tensors: Sequence[Tensor]) -> None:
    """Has the next call read `tensors` again."""
    vars(tensors[0]).pop("_last_reading", None)  # its memory may have moved since
    if reading := _readings.get(_identify(tensors)[0]):
        reading.is_settled = False


def products_in(tensors: Sequence[Tensor], *, for_call: bool) -> Products:
    place, versions = _identify(tensors)
    reading, in_capture = _readings.get(place), is_capturing(tensors[0])
    if reading and reading.versions == versions and (reading.is_settled or in_capture):
        return reading.products
    if in_capture:
        raise ArgumentError(
            "a BlockSparseLinear's layout was written, and cannot be read while a CUDA graph is "
            "captured; call the layer once before the capture"
        )
    try:
        with torch._C._DisableTorchDispatch():  # a compiled graph's first run is under a mode
            products = products_of(state.layout_in(tensors))
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(
            f"a BlockSparseLinear's buffers hold no layout: {error}. Load a sound state"
        ) from None
    remember(tensors, products, for_call)
    distributed.keep_versions_under_ddp()
    return products


def products_for_graph(header: Tensor, indptr: Tensor, indices: Tensor) -> Products:
    """`products_in`, for a call. A layer's own header keeps the way to its reading."""
    try:
        known_indptr, known_indices, reading = header._last_reading  # type: ignore[attr-defined]
    except AttributeError:
        pass
    else:
        is_same = indptr is known_indptr and indices is known_indices and reading.is_settled
        if is_same and reading.versions == (header._version, indptr._version, indices._version):
            products: Products = reading.products
            return products
    products = products_in(tensors := (header, indptr, indices), for_call=True)
    if all(map(is_watched, tensors)):  # which have versions, and whose copies drop attributes
        vars(header)["_last_reading"] = indptr, indices, _readings[_identify(tensors)[0]]
    return products
