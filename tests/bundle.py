"""Many kernels in one translation unit, since starting a compiler takes longer than a kernel."""

import dataclasses
import re
from unittest import mock

from opkit import planning
from opkit.backends.launch import with_type_checks
from opkit.backends.plan import Plan

_INCLUDE = re.compile(r"^\s*#include .*$", re.MULTILINE)
_FUNCTOR = re.compile(r"namespace (opkit::\w+) (\{.*?\})\s*using \1::", re.DOTALL)
_built = {}  # each emulated source's binary, and its place there


def numbered(launches, i):
    return [dataclasses.replace(launch, kernel=f"{launch.kernel}_{i}") for launch in launches]


def compile_together(compiler, programs):
    """One binary for pairs of source and launches. The kernels of the i-th are `numbered`."""
    includes, bodies, every_launch = {}, [], []
    for i, (source, launches) in enumerate(programs):
        includes |= dict.fromkeys(_INCLUDE.findall(source))
        names = "|".join(launch.kernel for launch in launches)
        body = re.sub(rf"(?<!::)\b({names})\((?=[^;]*?\)\s*{{)", rf"\1_{i}(", source)
        # A functor must stay within opkit's namespace, so the unit's is closed around it.
        apart = rf"}} namespace \1::unit{i} \2 namespace unit{i} {{ using \1::unit{i}::"
        body = _FUNCTOR.sub(apart, body)
        every_launch += (own := numbered(launches, i))
        usings = "".join(f"using unit{i}::{launch.kernel};" for launch in own)
        bodies.append(f"namespace unit{i} {{\n{_INCLUDE.sub('', body)}\n}}\n{usings}")
    source = with_type_checks("\n".join([*includes, *bodies]), every_launch)
    return compiler.compile(source, [launch.kernel for launch in every_launch])


def run_together(backend, run, cases):
    """`run(case)` for each case. On the cpu backend, one binary serves them all.

    A case that needs a new kernel runs the remaining cases meanwhile, and the last one compiles.
    """
    pending, wanted = list(cases), {}

    def run_pending():
        while pending:
            run(pending.pop())

    def plan(backend, source, launches, *rest):
        # Architectures differ in launch bounds, which the cpu backend ignores.
        source = re.sub(r"kResident = \d+", "kResident = 1", source)
        if source not in _built:
            wanted[source] = launches
            run_pending()
        if source not in _built:
            built = compile_together(backend.compiler, wanted.items())
            _built.update({source: (built, i) for i, source in enumerate(wanted)})
        built, i = _built[source]
        with mock.patch.object(backend.compiler, "compile", return_value=built):
            return Plan(backend, "", numbered(launches, i), *rest)

    with mock.patch.object(planning, "Plan", plan if backend.name == "cpu" else Plan):
        run_pending()
