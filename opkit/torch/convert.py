"""Converts a model's linear layers, and reports on each."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..backends.errors import ArgumentError, ArgumentTypeError
from ..backends.spec import as_integer
from ..layout import as_block, as_density
from ..timing import Stopwatch
from .linear import BlockSparseLinear
from .serving import backend_of, require_module
from .weight_readers import reader_of

_ROUNDS = 7


@dataclass(frozen=True)
class LayerReport:
    """One linear layer: why it was `skipped`, or else its `density` and any measured `speedup`."""

    name: str
    shape: tuple[int, int]
    skipped: str | None = None
    density: float | None = None
    speedup: float | None = None

    @property
    def faster(self) -> bool | None:
        """Whether the sparse layer beat the dense one. None if they were not timed."""
        return None if self.speedup is None else self.speedup > 1

    def __str__(self) -> str:
        what = f"{self.name} {self.shape}:"
        if self.skipped:
            return f"{what} skipped, as {self.skipped}"
        verdict = "not timed"
        if self.speedup is not None:
            verdict = f"{'faster' if self.faster else 'slower'}, at {self.speedup:.2f}x dense"
        return f"{what} density {self.density:.3g}, {verdict}"


class SparsifyReport(tuple[LayerReport, ...]):
    """A `LayerReport` for each linear layer, in the model's order. It prints as a line for each."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))


def _memory(tensor: Tensor) -> Hashable:
    """Equal for tied tensors, even if they are separate objects."""
    has_data = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return (tensor.device, at) if has_data and (at := tensor.data_ptr()) else id(tensor)


def _obstacle(
    model: nn.Module, name: str, linear: nn.Linear, uses: Counter[Hashable]
) -> str | None:
    if reader := reader_of(model, name):
        return f"{type(reader).__name__} reads its weight"
    if type(linear) is not nn.Linear or "forward" in vars(linear):
        return f"this {type(linear).__name__} may do more than nn.Linear"
    if uses[_memory(linear.weight)] > 1:
        return "its weight is tied"
    hooks = linear._forward_pre_hooks, linear._forward_hooks
    if any((*hooks, linear._backward_pre_hooks, linear._backward_hooks)):
        return "it has hooks, which would be lost"
    return None if linear.weight.numel() else "it is empty"


@torch.no_grad()
def measure_speedup(dense: nn.Linear, sparse: BlockSparseLinear, tokens: int) -> float:
    weight, backend = dense.weight, backend_of(dense.weight)
    generator = torch.Generator(weight.device)  # the user's random numbers stay as they are
    x = weight.new_empty((tokens, dense.in_features)).normal_(generator=generator)
    backend.synchronize()
    # The stopwatch watches the default stream.
    default = torch.cuda.default_stream(weight.device) if weight.is_cuda else None
    with torch.cuda.stream(default):
        times = Stopwatch(backend).time([lambda: dense(x), lambda: sparse(x)], _ROUNDS)
    dense_time, sparse_time = (statistics.median(seconds[1:]) for seconds in times)
    return dense_time / sparse_time


def sparsify(
    model: nn.Module,
    block: int = 32,
    density: float | None = None,
    filter: Callable[[str, nn.Linear], bool] | None = None,
    *,
    tokens: int | None = 4096,
) -> SparsifyReport:
    """Replace each nn.Linear that `filter(name, layer)` passes with `BlockSparseLinear.from_dense`.

    Layers on a GPU are timed on `tokens` rows, unless that is None. An error changes nothing.
    """
    require_module(model)
    if isinstance(model, nn.Linear):
        raise ArgumentError(
            "model: a lone nn.Linear has no parent; use BlockSparseLinear.from_dense"
        )
    if not (filter is None or callable(filter)):
        raise ArgumentTypeError(
            f"filter: expected a function of a name and a layer, got {filter!r}"
        )
    block, density = as_block(block), None if density is None else as_density(density)
    tokens = None if tokens is None else as_integer("tokens", tokens, 1)
    named = model.named_parameters, model.named_buffers
    uses = Counter(_memory(tensor) for find in named for _, tensor in find(remove_duplicate=False))

    reports, layers = [], {}
    for name, linear in model.named_modules():
        if not isinstance(linear, nn.Linear):
            continue
        shape, wanted = (
            (linear.out_features, linear.in_features),
            not filter or filter(name, linear),
        )
        if reason := _obstacle(model, name, linear, uses) if wanted else "the filter left it out":
            reports.append(LayerReport(name, shape, reason))
            continue
        try:
            layers[name] = layer = BlockSparseLinear.from_dense(linear, block, density)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(f"cannot convert {name}: {error}") from None
        layer.bias = linear.bias  # which may be tied
        # On the CPU a kernel is emulated, so its time would tell nothing.
        speedup = (
            measure_speedup(linear, layer, tokens) if tokens and layer.values.is_cuda else None
        )
        reports.append(LayerReport(name, shape, None, layer.layout.density, speedup))
    for name, layer in layers.items():
        model.set_submodule(name, layer)
    return SparsifyReport(reports)
