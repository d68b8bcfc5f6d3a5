"""Has Inductor's code call a layer's product as it calls cuBLAS: directly, on its own buffers.

Through torch's dispatcher, a product would take twice the host time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .readings import products_for_graph

_MANY_PRODUCTS = 32  # beside which mapping one chunk of frames for each call costs nothing
_CHUNK_SLOTS = 2048


def opkit_block_sparse_product(
    a: Tensor,
    b: Tensor,
    header: Tensor,
    indptr: Tensor,
    indices: Tensor,
    bias: Tensor | None = None,
    *,
    mode: str,
    activation: str | None,
    out: Tensor,
    signature: Any = None,
) -> None:
    """Inductor's cache holds code that calls this, so its parameters must stay."""
    # torch.compile picks a CUDA graph by its buffers' addresses. So a capture holds the header,
    # and no other layout can get its place.
    products = products_for_graph(header, indptr, indices)
    products.run(a, b, bias, mode, activation, out, signature, header)


def _write_padded(write: Callable[[Any], None], wrapper: Any) -> None:
    """Gives the graph's function so many locals that its frame starts a chunk with room to spare.

    CPython keeps frames in chunks of 16 KiB, and maps and unmaps one for each call that crosses an
    edge. A large graph's frame fills most of a chunk, so each of its launches might do that.
    """
    if not getattr(wrapper, "opkit_is_padded", False):
        wrapper.opkit_is_padded = True
        wrapper.writeline(f"if False: del {', '.join(f'_pad{i}' for i in range(_CHUNK_SLOTS))}")
    write(wrapper)


@functools.cache
def teach(operator: Any) -> None:
    """It is for when a compile has begun, since importing Inductor takes seconds."""
    from torch._inductor import ir, lowering, select_algorithm, utils, virtualized

    choice: Any = select_algorithm.ExternKernelChoice
    direct = choice(opkit_block_sparse_product)
    dispatched = lowering.fallback_handler(operator, False)  # type: ignore[no-untyped-call]

    def lower(a: Any, b: Any, bias: Any, mode: str, activation: Any, *rest: Any) -> Any:
        graph: Any = virtualized.V.graph
        if graph.cpp_wrapper:
            return dispatched(a, b, bias, mode, activation, *rest)
        *tensors, width = rest
        size: Sequence[Any] = [*a.get_size()[:-1], width]
        if mode == "weight":
            size = [tensors[2].get_size()[0], width, width]
        inputs = [
            ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(x))
            for x in (a, b, *tensors, *([] if bias is None else [bias]))
        ]
        layout = ir.FixedLayout(
            a.get_device(), a.get_dtype(), utils.convert_shape_to_inductor(size)
        )
        operands = [*inputs[:2], *inputs[5:]]
        kinds = " ".join(f"{x.get_device()} {x.get_dtype()} {len(x.get_size())}" for x in operands)
        signature = kinds, *(n for x in operands for n in x.get_size()), *layout.size
        options = {"mode": mode, "activation": activation, "signature": signature}
        result = direct.bind(inputs, layout, **options).output_node()
        graph.opkit_products = getattr(graph, "opkit_products", 0) + 1
        if graph.opkit_products >= _MANY_PRODUCTS:
            node = result.data.data
            node.codegen = functools.partial(_write_padded, node.codegen)
        return result

    lowering.register_lowering(operator, type_promotion_kind=None)(lower)
