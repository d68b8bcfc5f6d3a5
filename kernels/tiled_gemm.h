// Dense matmul on any tile (SimtTile, MmaTile): each block walks one along its share of k.
#pragma once

#include "opkit/split_k.h"

namespace opkit {

template <class Tile, class A, class B, class Out, class Index>
OPKIT_DEVICE void tiled_gemm(const A& a, const B& b, const Out& out, const GemmShape<Index>& shape,
                             const TileGrid& grid) {
  const auto place = grid.place(blockIdx.x);
  const auto part = shape.part(place.layer);
  const Index top = Index(place.row) * Tile::kM, left = Index(place.column) * Tile::kN;
  const int rows = saturate(shape.m - top), columns = saturate(shape.n - left);

  allow_next_launch(), await_previous_launch();
  Tile tile;
  accumulate_dense(tile, a, a.data + part.batch * a.batch_stride + a.offset(top, part.first), b,
                   b.data + part.batch * b.batch_stride + b.offset(left, part.first), rows, columns,
                   part.depth);
  tile.drain(rows, columns, [&](int row, int column, auto sums, int count) {
    out.store(place.layer, top + row, left + column, sums, count);
  });
}

}  // namespace opkit
