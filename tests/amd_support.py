"""What the tests of AMD targets share."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import opkit

MFMA_ARCHS = ("gfx908", "gfx90a", "gfx942")


@functools.cache
def emulator(arch):
    """Its kernels run once, on little data, so they are not worth optimising."""
    backend = opkit.get_backend("cpu", emulate=arch)
    backend.compiler = backend.make_compiler(backend.target)
    backend.compiler._options += ["-Og", "-fno-asynchronous-unwind-tables"]
    return backend


def issued(built, arch):
    """The MFMA instructions in each function of a code object."""
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    folders = os.pathsep.join(map(str, (rocm / "llvm/bin", rocm / "bin")))
    if not (tool := shutil.which("llvm-objdump", path=folders)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{rocm} has no llvm-objdump")
    listing = subprocess.check_output([tool, "-d", f"--mcpu={arch}", "-"], input=built.binary)
    _, *parts = re.split(r"\n\w+ <(\S+)>:\n", listing.decode())
    functions = zip(parts[::2], parts[1::2], strict=True)
    return {name: set(re.findall(r"\bv_mfma\w+", code)) for name, code in functions}


def mnemonic(mfma, arch):
    if arch != "gfx942":
        return f"v_mfma_f32_{mfma.name}"
    blocks = f"_{mfma.blocks}b" if mfma.blocks > 1 else ""
    inputs = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[mfma.dtype]
    return f"v_mfma_f32_{mfma.m}x{mfma.n}x{mfma.k}{blocks}_{inputs}"
