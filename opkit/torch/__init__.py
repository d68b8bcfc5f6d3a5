"""Block-sparse layers for PyTorch."""

from .. import extras

extras.require("torch")

from .convert import LayerReport, SparsifyReport, sparsify  # noqa: E402
from .linear import BlockSparseLinear  # noqa: E402
from .serving import prepare  # noqa: E402

__all__ = ["BlockSparseLinear", "LayerReport", "SparsifyReport", "prepare", "sparsify"]
