"""The fixtures that tests share: tiers, devices, compilers and caches."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from support.amd import MFMA_ARCHS, emulator

import opkit
from opkit.backends.registry import compiler_for
from opkit.core import planning

pytest_plugins = ["opkit.testing.plugin"]  # for a checkout that is not installed


def pytest_generate_tests(metafunc):
    if "cdna" in metafunc.fixturenames:
        names = [*MFMA_ARCHS, *{"hip"} & set(opkit.available_backends())]
        metafunc.parametrize("cdna", names, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except opkit.UnavailableError as error:
        if "[hip" in item.name and "no matrix instruction" in error.reason:  # a Radeon card
            pytest.skip(error.reason)
        raise


@pytest.fixture(params=["quick", pytest.param("rest", marks=pytest.mark.exhaustive)])
def tier(request):
    """Splits a sweep: the quick tier takes one case in `every`, and the exhaustive one the rest."""

    def share(cases, every=8, start=0):
        cases = list(cases)
        assert cases
        quick = range(start % min(every, len(cases)), len(cases), every)
        return [case for i, case in enumerate(cases) if (i in quick) == (request.param == "quick")]

    return share


@pytest.fixture
def cuda():
    try:
        return opkit.get_backend("cuda")
    except opkit.UnavailableError as error:
        pytest.skip(f"needs a GPU: {error.reason}")


@pytest.fixture
def hopper_gpu(cuda):
    if "wgmma" not in cuda.target.features:
        pytest.skip("needs a Hopper GPU")
    return cuda


@pytest.fixture
def cdna(request):
    """The emulation of each architecture that has MFMA, and a real card if there is one."""
    if request.param != "hip":
        return emulator(request.param)
    if "mfma" not in (card := opkit.get_backend("hip")).target.features:
        pytest.skip(f"{card.target} has no MFMA")
    return card


@pytest.fixture(scope="session")
def rocm():
    """hiprtc, which needs no GPU. CI must have it."""
    try:
        compiler_for(opkit.Target.parse("hip:gfx942"))
    except opkit.UnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """The tests share one cache, which is not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        run = tmp_path_factory.getbasetemp()
        run = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
        folder = os.environ.get("OPKIT_TEST_CACHE") or run / "cache"
        patch.setenv("OPKIT_CACHE_DIR", str(folder))
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, Path(__file__).parents[:2])))
        for name in ("OPKIT_TUNING", "OPKIT_BACKEND", "OPKIT_COMPILE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _no_dynamic_sources():
    """A `Pruner` adds some for the whole process, which changes what a later test compiles."""
    if config := sys.modules.get("torch.compiler.config"):
        config.dynamic_sources = ""


def _with_its_compiler(request):
    if request.param.startswith("hip"):
        request.getfixturevalue("rocm")
    elif request.param.startswith("cuda"):
        pytest.importorskip("cuda.bindings")
    return request.param


@pytest.fixture(params=["cuda:sm_90a", "hip:gfx942"])
def gpu_target(request):
    """One architecture of each vendor to compile for."""
    return _with_its_compiler(request)


@pytest.fixture(params=["cpu", "cuda:sm_80", "hip:gfx942"])
def any_target(request):
    return _with_its_compiler(request)


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("OPKIT_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def planned(monkeypatch, backend):
    """The operators for which a plan has been asked."""
    backend.trim()
    seen, plan = [], planning.plan
    monkeypatch.setattr(planning, "plan", lambda op, *rest: seen.append(op) or plan(op, *rest))
    return seen


@pytest.fixture
def device(backend):
    """The backend's device in PyTorch, which is seeded and has compiled nothing."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    return torch.device(backend.torch_device)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def data():
    if not (folder := os.environ.get("OPKIT_TEST_DATA")):
        pytest.skip("OPKIT_TEST_DATA does not name the folder of real matrices")
    return Path(folder)
