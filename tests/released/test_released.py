"""What users wrote and stored with a release still works."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from released import interface, stored
from support import Snippet
from torch.testing import assert_close

import opkit
from opkit.backends.compiling import store
from opkit.cli import main
from opkit.tuning import results

HEADERS = "portable", "dtypes", "tiles", "reductions", "divisor", "broadcast"
HEADERS += "shared_tile", "tensor_cores", "warpgroup", "scheduler"  # hopper.h has tests of its own


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def release(request):
    return request.param


def load(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def test_names_keep_their_parameters(release):
    now = interface.python_names()
    for name, old in json.loads((release / "names.json").read_text()).items():
        assert name in now
        by_position = [p for p in old if p[1].startswith("POSITIONAL")]
        assert now[name][: len(by_position)] == by_position, name
        assert all(parameter in now[name] for parameter in old), name
        added = [parameter for parameter in now[name] if parameter not in old]
        assert all(len(p) == 3 or p[1].startswith("VAR") for p in added), name


def test_commands_keep_their_flags(release):
    assert set((release / "flags.txt").read_text().splitlines()) <= set(interface.flags())


def test_headers_keep_their_include_names():
    prelude = "\n".join(f'#include "opkit/{name}.h"' for name in HEADERS)
    assert Snippet("out[t] = opkit::kWaveSize;", prelude=prelude).on_range("cpu")[0] == 32


def test_a_layout_file(release):
    assert opkit.BlockLayout.load(release / "mask.layout") == stored.LAYOUT


def test_a_state_dict_and_a_whole_layer(release):
    fresh = opkit.torch.BlockSparseLinear(24, 15, activation="relu")
    fresh.load_state_dict(torch.load(release / "state_dict.pt", weights_only=True))
    for layer in fresh, torch.load(release / "layer.pt", weights_only=False):
        assert layer.layout == stored.LAYOUT
        assert_close(layer.state_dict(), stored.layer().state_dict())
        assert_close(layer(stored.X), stored.layer().to_dense()(stored.X))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_state_dict_from_a_distributed_checkpoint(release, tmp_path):
    dcp.save(torch.load(release / "state_dict.pt", weights_only=True), checkpoint_id=tmp_path)
    layer = opkit.torch.BlockSparseLinear(24, 15, block=8, density=0.5, activation="relu")
    assert layer.layout != stored.LAYOUT
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(layer(stored.X), stored.layer()(stored.X))


def test_an_exported_program(release):
    layer, x = stored.layer(), stored.X[1:].clone().requires_grad_()
    program = torch.export.load(release / "program.pt2").module()
    results = [
        [y := run(x), *torch.autograd.grad(y.square().sum(), [x, run.values, run.bias])]
        for run in (program, layer)
    ]
    assert_close(*results)


def test_the_operator_of_old_programs_refuses_what_it_cannot_do():
    layer, product = stored.layer(), torch.ops.opkit.block_sparse_linear
    operands = stored.X, layer.values, layer.bias
    with pytest.raises(opkit.OpkitError, match="load its layer first"):
        product(*operands, "0" * 64, "forward", None)
    with pytest.raises(opkit.OpkitError, match="no gradient for gelu"):
        product(*operands, layer.layout.digest, "forward", "gelu").sum().backward()
    on_meta = [x.to("meta") for x in operands]
    assert product(*on_meta, layer.layout.digest, "forward", None).shape == (3, 15)


def test_pickled_operators(release, rng):
    old = load(release, "operators")
    assert old == stored.operators()
    later = load(release, "later_operators") if release.name != "0.1.0" else []
    assert later == stored.later_operators()[: len(later)]
    for op in *old.values(), *later:
        sample = op.samples(rng)[0]
        assert op.verify(op(*sample, backend="cpu"), *sample)


def test_other_pickles(release):
    assert load(release, "values") == stored.values()
    old = load(release, "others")
    assert old["elementwise"](np.float32([-1, 2]), 1.0, backend="cpu").tolist() == [1, 3]
    assert old["broadcast"].view_type("x") and old["broadcast"].shape == (6,)
    assert (str(old["error"]), old["memory"].in_use >= 0) == ("what\nlog", True)
    assert old["tuning"].candidates[0].seconds > 0 and old["tuning"].winner.runs


def test_a_cache_export(release, cold_cache):
    assert main(["cache", "import", str(release / "cache.zip")]) == 0
    with zipfile.ZipFile(release / "cache.zip") as archive:
        names = set(archive.namelist()) - {"manifest.json"}
        assert len(names) == 2
        assert all(store.read(name) == store.decode(archive.read(name)) for name in names)


def test_new_pickles_name_nothing_that_could_move():
    modules = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    layer = stored.layer()
    layer(stored.X)
    everything = stored.operators(), stored.later_operators(), stored.values(), stored.others()
    Watching(io.BytesIO(pickle.dumps((everything, layer)))).load()
    ours = {module for module in modules if module.startswith("opkit")}
    assert ours == {"opkit", "opkit.pickles", "opkit.primitives", "opkit.torch"}


def test_a_tuning_key_names_the_public_class(monkeypatch):
    monkeypatch.setattr(store, "digest", lambda name, *rest: name)
    folder = results._folder(opkit.XdlopsGemm(8, 8, 8), opkit.get_backend("cpu"))
    assert folder == "tuning/opkit.XdlopsGemm"
