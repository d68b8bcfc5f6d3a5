"""Chooses a config: a stored winner, the heuristic one, or the fastest that proves right."""

from __future__ import annotations

import logging
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backends.base import Backend
from ..backends.common.errors import (
    ArgumentError,
    CompileError,
    DeviceError,
    NotCompiledError,
    OpkitError,
    OutOfMemoryError,
    TuningError,
)
from ..backends.runtime.plan import Plan
from ..core import planning
from ..core.config import Config
from ..util import progress
from . import results
from .results import Candidate, TuningReport
from .timing import Stopwatch
from .trial import Trial, Workspace

if TYPE_CHECKING:
    from ..base import Operator

TIMED_MODES = ("partial", "full")
_MODES = ("none", *TIMED_MODES, "require")
_PARTIAL = 8
# Every candidate is timed. Then those within a factor of the best get more rounds, twice over.
_HEATS = ((1.3, 4), (1.06, 10))
_HEAT_SECONDS = 0.05  # a candidate's time in a heat, beyond which its rounds are cut
# These say nothing about a candidate, so they end the tuning rather than enter its result.
_TRANSIENT = NotCompiledError, OutOfMemoryError

_log = logging.getLogger("opkit")


def as_mode(tuning: Any) -> str:
    source = "OPKIT_TUNING" if tuning is None else "tuning"
    mode = os.environ.get("OPKIT_TUNING") or "none" if tuning is None else tuning
    if mode not in _MODES:
        raise ArgumentError(f"{source}: expected one of {', '.join(_MODES)}, got {mode!r}")
    return str(mode)


def _serves(report: TuningReport | None, mode: str) -> bool:
    return report is not None and (mode != "full" or report.mode == "full")


def stored(op: Operator, backend: Backend, mode: str) -> TuningReport | None:
    """The result that spares `op` a tuning in this mode."""
    report = results.load(op, backend)
    return report if _serves(report, mode) else None


def choose(op: Operator, backend: Backend, mode: str, may_time: bool) -> Config:
    report = results.load(op, backend)
    has_work = planning.has_work(op)
    if mode in TIMED_MODES and may_time and has_work and not _serves(report, mode):
        with backend.timing_lock:  # whoever held it may have tuned this very operator
            report = stored(op, backend, mode) or tune(op, backend, mode)
    if report is None and mode == "require" and has_work:
        raise TuningError(
            f'tuning is "require", but {op} has no stored result for {backend.device_name}; '
            'call it once with tuning="full", or use its tune()'
        )
    config = report.winner if report else planning.valid(op, backend.target, None)
    _log.debug("%s uses the %s %s", op, "tuned" if report else "heuristic", config)
    return config


def tune(op: Operator, backend: Backend, mode: str) -> TuningReport:
    if mode not in TIMED_MODES:
        raise ArgumentError(f"mode: expected partial or full, got {mode!r}")
    space = planning.search_space(op, backend.target)
    _require_room(op)
    if mode == "partial":
        guess = planning.valid(op, backend.target, None)
        space = list(dict.fromkeys([guess] * (guess in space) + space))[:_PARTIAL]
    with (
        backend.timing_lock,
        progress.bar(f"Tuning {type(op).__name__}", 2 * len(space)) as advance,
    ):
        candidates = _contest(op, backend, space, advance)
        backend.pool.release()
    ranked = tuple(sorted(candidates, key=results.by_speed))
    report = TuningReport(repr(op), backend.device_name, mode, ranked)
    if ranked[0].seconds is None:
        raise TuningError(f"no candidate passed: {report}")
    for candidate in ranked:
        if candidate.error:
            _log.warning("%s failed with %s: %s", op, candidate.config, candidate.error)
    _log.info("tuned %s: %s is the fastest of %d", op, report.winner, len(ranked))
    if mode == "full" or not stored(op, backend, "full"):
        results.save(op, backend, report)
        Backend.calls.clear()
    return report


def _require_room(op: Operator) -> None:
    """A system that overcommits would grant the samples' memory, and then kill the process."""
    needed = sum(spec.nbytes for spec in op.specs.values())
    if needed > (has := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise OutOfMemoryError(
            f"tuning checks results on the host, which has {has / 2**30:.0f} GiB of memory, and "
            f"the operands take {needed / 2**30:.0f} GiB; tune a smaller size"
        )


def _contest(
    op: Operator, backend: Backend, space: Sequence[Config], advance: Callable[[], None]
) -> list[Candidate]:
    errors: dict[Config, str] = {}

    def build(config: Config) -> Plan | None:
        try:
            return planning.new_plan(op, backend, config)
        except _TRANSIENT:
            raise
        except (CompileError, ArgumentError, DeviceError) as error:
            errors[config] = str(error)
            return None
        finally:
            advance()

    with planning.workers() as pool:
        builds = pool.map(build, space)
        rng = np.random.default_rng(0)
        trials = [Trial(op, backend, sample, rng) for sample in op.samples(rng)]
        plans = {config: plan for config, plan in zip(space, builds, strict=True) if plan}
    sizes = {config: op.workspace_bytes(backend.target, config) for config in plans}
    workspace = Workspace(backend, max(sizes.values(), default=0))

    runners = {}
    for config, plan in plans.items():
        try:
            checks = (trial.check(plan, workspace, sizes[config]) for trial in trials)
            reason = next((verdict.reason for verdict in checks if not verdict), None)
        except _TRANSIENT:
            raise
        except OpkitError as error:
            _require_alive(backend, op, config)
            reason = str(error)
        if reason is None:
            runners[config] = trials[0].runner(plan, workspace)
        else:
            errors[config] = reason
        advance()
    seconds = _race(backend, runners)
    return [Candidate(config, seconds.get(config), errors.get(config)) for config in space]


def _require_alive(backend: Backend, op: Operator, config: Config) -> None:
    """A bad access ends a GPU's context, and every later candidate would be blamed for it."""
    try:
        backend.synchronize()
    except DeviceError as error:
        raise DeviceError(f"{op} with {config} left {backend} unusable: {error}") from None


def _race(backend: Backend, runners: Mapping[Config, Callable[[], None]]) -> dict[Config, float]:
    if not runners:
        return {}
    stopwatch = Stopwatch(backend)
    times = dict(zip(runners, stopwatch.time([*runners.values()], 1), strict=True))
    for factor, most in _HEATS:
        best = min(map(statistics.median, times.values()))
        close = [config for config in times if statistics.median(times[config]) <= factor * best]
        rounds = max(2, min(most, int(_HEAT_SECONDS / max(best, 1e-9))))
        for config, more in zip(
            close, stopwatch.time([runners[c] for c in close], rounds), strict=True
        ):
            times[config] += more
    return {config: statistics.median(seconds) for config, seconds in times.items()}
