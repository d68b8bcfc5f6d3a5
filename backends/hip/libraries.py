"""Which of ROCm's libraries hip-python loads, and what to do when it cannot."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..common.errors import UnavailableError

INSTALL = "run: pip install 'hip-python==10.*'"
INSTALL_ROCM = "install ROCm 6.3 or later, and name its folder in ROCM_PATH unless it is /opt/rocm"


def release_name(version: int) -> str:
    """From the number that hipRuntimeGetVersion gives."""
    return f"{version // 10**7}.{version // 10**5 % 100}.{version % 10**5}"


def torchs_rocm(library: str) -> dict[str, str]:
    """The environment in which hip-python loads `library` from torch's wheel, if that has it."""
    spec = importlib.machinery.PathFinder.find_spec("torch")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    found = folder and (folder / f"lib/lib{library}.so").exists()
    return {"ROCM_PATH": str(folder)} if found else {}


@contextlib.contextmanager
def _torchs_runtime() -> Iterator[None]:
    """Points hip-python to the runtime in torch's wheel, if any: two would share no streams."""
    before = os.environ.get("ROCM_PATH")
    os.environ.update(torchs_rocm("amdhip64"))
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("ROCM_PATH", None)
        else:
            os.environ["ROCM_PATH"] = before


@functools.cache
def runtime_fault(hip: Any) -> str | None:
    """Loads the runtime, or says why not. It tries once, as each failure may kill the process.

    When glibc undoes a load while its table of thread-local modules is nearly full, it reads past
    the table's end, and then exits at the next new thread. Every cpu kernel adds to that table.
    """
    try:
        with _torchs_runtime():
            hip.hipRuntimeGetVersion()  # the first call loads the library
    except (RuntimeError, OSError) as error:
        return str(error)
    return None


def load_failure(what: str, message: str) -> UnavailableError:
    """From hip-python's message, which quotes the path that it tried and the loader's reason."""
    found = re.fullmatch(r"""failed to dlopen 'b.(.*).': b.(.*)['"]""", message)
    path, why = found.groups() if found else ("", message)
    if not found or why.startswith(f"{path}: cannot open shared object file: No such file"):
        return UnavailableError(f"there is no {what} ({why})", INSTALL_ROCM)
    return UnavailableError(
        f"{path} is there, but did not load",
        f"mend what the loader reports, or name another ROCm in ROCM_PATH: {why}",
    )
