"""Source to binary, with no device: the compiler interface and the cache in front of it."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import store
from .errors import NotCompiledError
from .memo import Memo
from .target import Target

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
"""The host's cores that this process may use."""

_KERNELS = Path(__file__).resolve().parent.parent / "kernels"
_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)["<]([^">\n]+)[">]', re.MULTILINE)

_log = logging.getLogger("opkit")
_binaries: Memo[Compiled] = Memo(512)


@dataclass(frozen=True)
class KernelResources:
    """What a kernel uses, by the compiler's report. `shared_bytes` is the static part."""

    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0


@dataclass(frozen=True)
class Compiled:
    """A binary and the resources of its kernels."""

    binary: bytes = dataclasses.field(repr=False)
    kernels: Mapping[str, KernelResources]


def gather_headers(source: str) -> tuple[str, dict[str, str]]:
    """`source` and every header that it reaches, with the includes renamed to match.

    Compilers see this snapshot, never the files, so a binary is built from just what was hashed.
    "opkit/x.h" is one of opkit's headers; any other path counts from the including file's folder,
    which for `source` is the working directory.
    """
    names: dict[Path, str] = {}
    headers: dict[str, str] = {}

    def rename(text: str, folder: Path) -> str:
        def replace(match: re.Match[str]) -> str:
            written = match[2]
            own = written.startswith("opkit/")
            path = (
                _KERNELS / written.removeprefix("opkit/") if own else (folder / written).resolve()
            )
            if path not in names:
                if not path.is_file():
                    return match[0]
                name = names[path] = written if own else f"user{len(names)}/{path.name}"
                headers[name] = rename(path.read_text("utf-8-sig", "replace"), path.parent)
            return f'{match[1]}"{names[path]}"'

        return _INCLUDE.sub(replace, text)

    return rename(source, Path()), headers


@functools.cache
def own_headers() -> dict[str, str]:
    """A short digest of each of opkit's headers."""
    paths = sorted(_KERNELS.glob("*.h"))
    return {f"opkit/{path.name}": store.digest(path.read_text("utf-8"))[:12] for path in paths}


class Compiler(ABC):
    """Compiles kernel source for one target. Its methods are called from several threads."""

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    @abstractmethod
    def identity(self) -> str:
        """All but the source that shapes a binary: compiler, version, architecture and options."""

    @abstractmethod
    def build(self, source: str, headers: Mapping[str, str], kernels: Sequence[str]) -> Compiled:
        """Compile `source`, whose `kernels` will be launched, or raise `CompileError`."""

    def origin(self, headers: Mapping[str, str]) -> dict[str, Any]:
        """What a cache entry records, so that another machine can tell whether it has a use."""
        used = {name: digest for name, digest in own_headers().items() if name in headers}
        return {"target": str(self.target), "compiler": self.identity, "headers": used}

    def compile(self, source: str, kernels: Sequence[str]) -> Compiled:
        """`build`, unless the binary is in memory or on disk."""
        source, headers = gather_headers(source)
        kernels = sorted(set(kernels))
        name = (
            f"binaries/{store.digest(self.target.backend, self.identity, source, headers, kernels)}"
        )
        what = f"{', '.join(kernels)} for {self.target}"

        def fetch() -> Compiled:
            if entry := store.read(name):
                _log.debug("found %s in the disk cache", what)
                store.touch(name)
                saved = entry[0]["kernels"]
                return Compiled(entry[1], {k: KernelResources(**r) for k, r in saved.items()})
            if os.environ.get("OPKIT_COMPILE") == "never":
                raise NotCompiledError(f"{what} is not in {store.root()}, and OPKIT_COMPILE=never")
            start = time.perf_counter()
            built = self.build(source, headers, kernels)
            _log.info("compiled %s in %.2f s", what, time.perf_counter() - start)
            resources = {k: dataclasses.asdict(used) for k, used in built.kernels.items()}
            store.write(name, {"kernels": resources, "origin": self.origin(headers)}, built.binary)
            return built

        if _binaries.peek(key := (store.root(), name)):
            _log.debug("found %s in memory", what)
        return _binaries.get(key, fetch)
