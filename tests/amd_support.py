"""What the tests of AMD targets share."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

MFMA_ARCHS = ("gfx908", "gfx90a", "gfx942")


def mnemonics(built, arch):
    """The instructions of a code object."""
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    folders = os.pathsep.join(map(str, (rocm / "llvm/bin", rocm / "bin")))
    if not (tool := shutil.which("llvm-objdump", path=folders)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{rocm} has no llvm-objdump")
    listing = subprocess.check_output([tool, "-d", f"--mcpu={arch}", "-"], input=built.binary)
    return set(re.findall(r"^\t(\w+)", listing.decode(), re.MULTILINE))


def issued(built, arch):
    return {name for name in mnemonics(built, arch) if name.startswith("v_mfma")}


def mnemonic(mfma, arch):
    if arch != "gfx942":
        return f"v_mfma_f32_{mfma.name}"
    blocks = f"_{mfma.blocks}b" if mfma.blocks > 1 else ""
    inputs = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[mfma.dtype]
    return f"v_mfma_f32_{mfma.m}x{mfma.n}x{mfma.k}{blocks}_{inputs}"
