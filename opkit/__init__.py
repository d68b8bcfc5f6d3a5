"""GPU operators that write, compile, tune, cache and launch their own kernels."""

import importlib as _importlib
import typing as _typing

from .auto_matmul.function import MatmulChoice, explain_matmul, matmul
from .backends.array import DeviceArray
from .backends.base import Backend, Kernel
from .backends.compiler import Compiled, Compiler, KernelResources
from .backends.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    DeviceError,
    OpkitError,
    OutOfMemoryError,
    TuningError,
    UnavailableError,
)
from .backends.launch import Launch, Pointer, Struct, TensorMap
from .backends.registry import available_backends, get_backend
from .backends.spec import TensorSpec
from .backends.stream import Event, Stream
from .backends.target import Target
from .base import Operator
from .config import Config
from .expression.activations import erf, gelu, relu, sigmoid, silu
from .fusion import elementwise
from .layout import BlockLayout
from .operand import Operand, Verdict
from .ops.block_sparse.dot import BlockSparseDot
from .ops.elementwise import BroadcastElementwise
from .ops.gemm import Gemm
from .ops.reduce import Reduce
from .ops.simt_matmul import Float32SimtMatmul
from .ops.xdlops_gemm import XdlopsGemm
from .tuning_store import TuningReport

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Backend",
    "BlockLayout",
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
    "available_backends",
    "elementwise",
    "erf",
    "explain_matmul",
    "gelu",
    "get_backend",
    "matmul",
    "relu",
    "sigmoid",
    "silu",
]

_ON_FIRST_USE = ("testing", "torch")  # subpackages that most programs need not load

if not _typing.TYPE_CHECKING:  # a type checker would take it to allow any name

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(f"{__name__}.{name}")
