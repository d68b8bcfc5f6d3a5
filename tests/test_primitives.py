"""The primitives that the built-in operators do not already try in full."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import Snippet

import opkit
from opkit import Pointer, Struct
from opkit.primitives import divisor


def test_tiles_convert_pad_and_stop_at_the_edge(backend):
    body = """
    using namespace opkit;
    using Tile = Tile1D<64, 4, 2, true>;
    auto values = Tile::read<double>(in, 301, -1);
    const auto indices = Tile::indices(1000);
    for (int i = 0; i < Tile::kCount; ++i) values.at[i] += indices.at[i];
    Tile::write(out, 403, values);

    using Patch = Tile2D<64, 16, 8, 2, true>;
    const Corner<const float, int> strided = {in, 3, 6, 1, 9};
    const auto patch = Patch::read<int64, Move::kElements>(strided, 7);
    Patch::write(Corner<float, int>{out + 512, 4, 8, 10, 1}, patch);
    """
    got = Snippet(body, n=600, prelude='#include "opkit/tiles.h"').on_range(backend)
    expected = np.zeros(600)
    expected[:403] = np.where(np.arange(403) < 301, np.arange(403), -1) + np.arange(1000, 1403)
    patch = expected[512:552].reshape(4, 10)
    patch[:, :8] = 7
    patch[:3, :6] = np.arange(3)[:, None] + 9 * np.arange(6)
    assert_array_equal(got, expected)


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_fast_division_is_exact_up_to_the_largest_index(backend, rng, index):
    top = np.iinfo(index).max
    values = [1, 2, 3, 7, 641, 2**30, 2**30 + 1, top - 1, top, *rng.integers(1, top, 55).tolist()]
    word = f"opkit::{np.dtype(index)}"

    class Dividing(Snippet):
        def source(self, target, config):
            return super().source(target, config).replace("* out)", "* out, Table table)")

    body = f"""const auto by = table.at[t];
    const {word} last = {top} / by.value * by.value;
    const {word} dividends[] = {{0, 1, by.value - 1, by.value, last - 1, last, {top}}};
    for (const {word} x : dividends) {{
      out[t] += by.quotient(x) == x / by.value && by.remainder(x) == x % by.value;
    }}"""
    prelude = f'#include "opkit/divisor.h"\nstruct Table {{ opkit::Divisor<{word}> at[64]; }};'
    table = Struct(*(divisor(value, index) for value in values))
    op = Dividing(body, prelude=prelude, arguments=(Pointer("in"), Pointer("out"), table))
    assert op.on_range(backend).tolist() == [7] * 64
    for value in (0, top + 1):
        with pytest.raises(opkit.ArgumentError, match="positive and fit"):
            divisor(value, index)
