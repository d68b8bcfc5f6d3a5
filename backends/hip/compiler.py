"""Builds kernel source into a code object with hiprtc. It needs ROCm's libraries, but no GPU.

hiprtc kills its process when it meets an architecture that it does not know, or an instruction that
the target lacks. So each build runs in a child, which also lets several run at once.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import store
from ..compiler import Compiled, Compiler
from ..errors import CompileError, UnavailableError
from ..gpu import require_kernels
from ..target import Target
from . import code_object

INSTALL = "run: pip install 'hip-python==10.*'"
INSTALL_ROCM = "install ROCm 6.3 or later, and name its folder in ROCM_PATH unless it is /opt/rocm"

_WORKER = Path(__file__).with_name("worker.py")
_PRELUDE = Path(__file__).with_name("prelude.h").read_text()
# As on the other backends, a function with no qualifier is a device function.
_FRAME = """#include "prelude.h"
#pragma clang force_cuda_host_device begin
#line 1
{}
#pragma clang force_cuda_host_device end
"""


def _ask(request: Mapping[str, Any]) -> dict[str, str]:
    done = subprocess.run(
        [sys.executable, "-P", _WORKER],
        input=json.dumps(request),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        return {"log": f"hiprtc crashed (status {done.returncode})\n{done.stderr}"}
    answer: dict[str, str] = json.loads(done.stdout.splitlines()[-1])
    if "missing" in answer:
        raise UnavailableError(f"hiprtc did not load ({answer['missing']})", INSTALL_ROCM)
    return answer


@functools.cache
def _version() -> str:
    if not importlib.util.find_spec("hip"):
        raise UnavailableError("hip-python is missing", INSTALL)
    if "version" not in (answer := _ask({})):
        raise UnavailableError(answer["log"].strip(), INSTALL_ROCM)
    return answer["version"]


class HiprtcCompiler(Compiler):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._version = f"hiprtc {_version()} {store.digest(_PRELUDE, _FRAME)}"
        self._options = [
            f"--offload-arch={target.arch}",
            "-std=c++17",
            "-O3",
            "-fno-strict-aliasing",
            "-fno-slp-vectorize",  # its pairing of registers makes large tiles spill
            "-Wno-c++11-narrowing",  # NVRTC and g++ only warn
            "-DOPKIT_HIP",
            f"-DOPKIT_WAVE_SIZE={target.wave_size}",
        ]

    @property
    def identity(self) -> str:
        return " ".join([self._version, *self._options])

    def build(self, source: str, headers: Mapping[str, str], kernels: Sequence[str]) -> Compiled:
        failure = f"{', '.join(kernels)} did not compile for {self.target}"
        files = {**headers, "prelude.h": _PRELUDE}
        answer = _ask({"source": _FRAME.format(source), "headers": files, "options": self._options})
        if "binary" not in answer:
            raise CompileError(failure, answer["log"])
        binary = bytes.fromhex(answer["binary"])
        built = Compiled(binary, code_object.resources(binary))
        return require_kernels(built, kernels, failure, answer["log"])
