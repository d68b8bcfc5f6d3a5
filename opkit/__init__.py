"""GPU operators that write, compile, tune, cache and launch their own kernels."""

import importlib as _importlib
import typing as _typing

from . import pickles as _pickles
from . import primitives as primitives
from .backends.base import Backend, Kernel
from .backends.common.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    DeviceError,
    OpkitError,
    OutOfMemoryError,
    TuningError,
    UnavailableError,
)
from .backends.common.spec import TensorSpec
from .backends.common.target import Target
from .backends.compiling.compiler import Compiled, Compiler, KernelResources
from .backends.registry import available_backends, get_backend
from .backends.runtime.array import DeviceArray
from .backends.runtime.launch import Launch, Pointer, Struct, TensorMap
from .backends.runtime.stream import Event, Stream
from .base import Operator
from .call.bound import BoundCall as _BoundCall
from .core.config import Config
from .core.operand import Operand, Verdict
from .core.scalar import Scalar
from .expression.activations import erf, gelu, relu, sigmoid, silu
from .interop import dynamo as _dynamo
from .ops.attention.function import attention
from .ops.attention.operator import BlockSparseAttention
from .ops.block_sparse.dot import BlockSparseDot
from .ops.elementwise.broadcast import BroadcastElementwise
from .ops.elementwise.function import Fused as _Fused
from .ops.elementwise.function import elementwise
from .ops.gemm.base import Gemm
from .ops.gemm.function import MatmulChoice, explain_matmul, matmul
from .ops.gemm.simt import Float32SimtMatmul
from .ops.gemm.xdlops import XdlopsGemm
from .ops.grouped.function import grouped_matmul
from .ops.grouped.gemm import GroupedGemm
from .ops.reduce.reduction import Reduce
from .sparsity.layout import BlockLayout
from .tuning.results import TuningReport

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Backend",
    "BlockLayout",
    "BlockSparseAttention",
    "BlockSparseDot",
    "BroadcastElementwise",
    "CompileError",
    "Compiled",
    "Compiler",
    "Config",
    "DeviceArray",
    "DeviceError",
    "Event",
    "Float32SimtMatmul",
    "Gemm",
    "GroupedGemm",
    "Kernel",
    "KernelResources",
    "Launch",
    "MatmulChoice",
    "Operand",
    "Operator",
    "OpkitError",
    "OutOfMemoryError",
    "Pointer",
    "Reduce",
    "Scalar",
    "Stream",
    "Struct",
    "Target",
    "TensorMap",
    "TensorSpec",
    "TuningError",
    "TuningReport",
    "UnavailableError",
    "Verdict",
    "XdlopsGemm",
    "attention",
    "available_backends",
    "elementwise",
    "erf",
    "explain_matmul",
    "gelu",
    "get_backend",
    "grouped_matmul",
    "matmul",
    "relu",
    "sigmoid",
    "silu",
]

_pickles.publish(__name__)
_pickles.install()
_dynamo.keep_out_of([*map(globals().get, __all__), _BoundCall, _Fused])

_ON_FIRST_USE = ("jax", "testing", "torch", "transformers")  # most programs need not load these

if not _typing.TYPE_CHECKING:  # a type checker would take it to allow any name

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(f"{__name__}.{name}")
