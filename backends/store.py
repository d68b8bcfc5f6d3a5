"""The cache on disk. Entries are written atomically and checksummed, and a fault is never fatal.

An entry is a line `opkit <version> <sha256 of the rest>`, a line of JSON, and then raw bytes.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import warnings
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

_log = logging.getLogger("opkit")
_unwritable: dict[Path, object] = {}


def digest(*parts: Any) -> str:
    """A name for JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


def root() -> Path:
    if moved := os.environ.get("OPKIT_CACHE_DIR"):
        return Path(os.path.expanduser(moved))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opkit")


def _header(body: bytes) -> bytes:
    return f"opkit {FORMAT_VERSION} {hashlib.sha256(body).hexdigest()}".encode()


def exists(name: str) -> bool:
    return os.path.exists(root() / name)


def read(name: str) -> tuple[Any, bytes] | None:
    """The description and bytes stored under `name`, or None if they are missing or damaged."""
    try:
        header, _, body = (root() / name).read_bytes().partition(b"\n")
    except OSError:
        return None
    if header != _header(body):
        _log.info("ignoring the damaged cache entry %s", name)
        return None
    description, _, data = body.partition(b"\n")
    return json.loads(description), data


def write_whole(path: Path, data: bytes) -> None:
    """A reader finds the old file or the new one, and a failure leaves the old one."""
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def write(name: str, description: Any, data: bytes = b"") -> bool:
    """Whether the entry was stored."""
    folder = root()
    path = folder / name
    body = json.dumps(description).encode() + b"\n" + data
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, _header(body) + b"\n" + body)
    except OSError as error:
        if _unwritable.setdefault(folder, error) is error:
            warnings.warn(
                f"opkit cannot write to its cache {folder} ({error.strerror}), so every process "
                "will compile again; set OPKIT_CACHE_DIR to a folder with room",
                RuntimeWarning,
                stacklevel=2,
            )
        return False
    return True
