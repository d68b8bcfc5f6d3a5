"""The hip backend with no AMD GPU: the real hiprtc, and the driver on a stand-in runtime."""

import dataclasses
import os
import subprocess
from pathlib import Path

import pytest
from support import Snippet, run_python
from support.stand_in import run_cases

import opkit
from opkit import Target
from opkit.backends.hip.libraries import INSTALL, INSTALL_ROCM, load_failure

pytestmark = pytest.mark.usefixtures("rocm")


def test_the_driver_on_a_stand_in_runtime():
    run_cases("hip_driver_cases.py")


@pytest.mark.parametrize(
    ("arch", "body", "message"),
    [
        ("gfx9999", "", "did not compile for hip:gfx9999"),
        ("gfx942", "out[t] = undeclared;", r"kernel:5:.*undeclared identifier"),
        (
            "gfx942",
            """using Pair = short __attribute__((ext_vector_type(2)));
               using Sums = float __attribute__((ext_vector_type(4)));
               const Pair x = t;
               out[t] = __builtin_amdgcn_mfma_f32_4x4x2bf16(x, x, Sums(0), 0, 0, 0).x;""",
            r"(?s)did not compile for hip:gfx942.*mfma.f32.4x4x2bf16",
        ),
    ],
    ids=["architecture", "syntax", "instruction"],
)
def test_what_hiprtc_cannot_build_is_a_compile_error(arch, body, message):
    with pytest.raises(opkit.CompileError, match=message):
        Snippet(body).compile(dataclasses.replace(Target.parse("hip:gfx942"), arch=arch))


@pytest.mark.parametrize("arch", ["gfx90a", "gfx1100"])
def test_cudas_words_compile_and_the_report_shows_scratch_and_shared_memory(arch):
    body = """__shared__ float s[64]; s[t] = twice(in[t]); __syncwarp();
              volatile float own[40];
              for (int i = 0; i < 40; ++i) own[i] = __shfl_sync(~0u, s[i], 3, 8);
              out[t] = __shfl_up_sync(~0u, own[t], 1) + __shfl_down_sync(~0u, s[t ^ 1], 1);"""
    op = Snippet(body, prelude="float twice(float x) { return 2 * x; }")
    used = op.compile(f"hip:{arch}").kernels["snippet"]
    assert used.registers > 0
    assert (used.shared_bytes, used.spill_bytes >= 160) == (256, True)


def test_a_missing_kernel_is_a_compile_error():
    with pytest.raises(opkit.CompileError, match='no extern "C" kernel snippet'):
        Snippet("", prelude="#define snippet other").compile("hip:gfx908")


def test_missing_packages_and_broken_libraries_name_their_remedy(tmp_path):
    code = """
        import sys, opkit
        def print_remedies():
            op = opkit.Float32SimtMatmul(8, 8, 8)
            for action, name in (opkit.get_backend, "hip"), (op.compile, "hip:gfx942"):
                try:
                    action(name)
                except opkit.UnavailableError as error:
                    print(error.remedy)
        sys.modules["hip"] = None
        print_remedies()
        del sys.modules["hip"]
        print_remedies()"""
    (tmp_path / "lib").mkdir()
    for name in ("amdhip64", "hiprtc"):
        (tmp_path / f"lib/lib{name}.so").touch()
    remedies = run_python(code, ROCM_PATH=str(tmp_path)).splitlines()
    assert remedies[:2] == [INSTALL, INSTALL]
    for remedy, name in zip(remedies[2:], ("amdhip64", "hiprtc"), strict=True):
        assert remedy.endswith(f"{tmp_path}/lib/lib{name}.so: file too short")


def test_a_runtime_that_did_not_load_is_not_tried_again(tmp_path):
    (tmp_path / "lib").mkdir()
    (broken := tmp_path / "lib/libamdhip64.so").touch()
    code = """
        import os, sys
        from opkit.backends.registry import fault
        print(fault("hip").reason)
        os.remove(sys.argv[1])  # a second try would notice
        print(fault("hip").reason)"""
    reasons = run_python(code, broken, ROCM_PATH=str(tmp_path)).splitlines()
    assert reasons == [f"{broken} is there, but did not load"] * 2


def test_only_a_library_that_is_not_there_calls_for_an_install():
    absent = "{}: cannot open shared object file: No such file or directory"
    message = f"failed to dlopen 'b'libhiprtc.so'': b'{absent}'"
    assert load_failure("hiprtc", message.format("libhiprtc.so")).remedy == INSTALL_ROCM
    needy = load_failure("hiprtc", message.format("libdrm.so.2"))
    assert needy.remedy.endswith(absent.format("libdrm.so.2"))


@pytest.mark.exhaustive
def test_hiprtc_comes_from_torchs_wheel_where_there_is_no_rocm(tmp_path, cold_cache):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/lib").symlink_to(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib"))
    code = """
        import sys, support
        sys.path.insert(0, sys.argv[1])
        print(*support.Snippet("").compile("hip:gfx942").kernels)"""
    assert run_python(code, tmp_path, ROCM_PATH="nowhere") == "snippet"


def test_the_runtime_in_torchs_wheel_is_the_one_loaded(tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    source = """int hipRuntimeGetVersion(int* version) { return 0; }
                int hipGetDeviceCount(int* count) { return 35; }"""
    command = ["g++", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "torch/lib/libamdhip64.so"]
    subprocess.run(command, input=source, text=True, check=True)
    code = """
        import os, sys, opkit
        sys.path.insert(0, sys.argv[1])
        try:
            opkit.get_backend("hip")
        except opkit.UnavailableError as error:
            print(error.reason, os.environ["ROCM_PATH"])"""
    output = run_python(code, tmp_path, ROCM_PATH="elsewhere")
    assert output == "HIP did not start (hipErrorInsufficientDriver) elsewhere"
