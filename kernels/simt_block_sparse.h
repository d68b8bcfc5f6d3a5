// Dense times block-sparse on the FMA units, for any square block.
//
// A thread block computes rows of x against one column of W's blocks, or a strip of it when W's
// blocks are wider than the tile. A table built on the host lists that column's blocks, so the tile
// loop is the dense one, fed with the slices that the table names. Absent blocks are never read.
#pragma once

#include "opkit/simt_tile.h"

namespace opkit {

// The table is one header for each output block column, longest first, and then all pairs.
struct ColumnHeader {
  int32 offset;  // of its first pair, in int32 from the table's start
  int32 count, column;
};

struct BlockPair {
  int32 input, weight;
};

template <class Index>
struct SparseShape {
  Index m, n, k;
};

template <class Tile, int Block, class X, class W, class Out, class Index>
OPKIT_DEVICE void simt_block_sparse(const X& x, const W& w, const Out& out, const int32* table,
                                    const SparseShape<Index>& shape, const TileGrid& grid) {
  constexpr int kStrips = (Block + Tile::kN - 1) / Tile::kN;
  constexpr int kSlices = (Block + Tile::kK - 1) / Tile::kK;
  const auto place = grid.place(blockIdx.x);
  const auto header = reinterpret_cast<const ColumnHeader*>(table)[place.column / kStrips];
  const int strip = place.column % kStrips * Tile::kN;
  const Index top = Index(place.row) * Tile::kM, left = Index(header.column) * Block + strip;
  const int rows = saturate(shape.m - top);
  const int columns = lesser(saturate(shape.n - left), Block - strip);
  if (columns <= 0) return;

  // Each pair is read a block ahead of its use, which hides the read. A spare one ends the table.
  const auto* pairs = reinterpret_cast<const BlockPair*>(table + header.offset);
  BlockPair pair = *pairs;
  int done = 0;
  Tile tile;
  tile.accumulate(x, w, rows, columns, header.count * kSlices, [&] {
    const Index k = Index(pair.input) * Block + done;
    const Slice slice = {x.data + x.offset(top, k),
                         w.data + pair.weight * w.batch_stride + w.offset(strip, done),
                         lesser(saturate(shape.k - k), Block - done)};
    done += Tile::kK;
    if (done >= Block) done = 0, pair = *++pairs;
    return slice;
  });
  tile.drain(rows, columns, [&](int row, int column, auto sums, int count) {
    out.store(0, top + row, left + column, sums, count);
  });
}

}  // namespace opkit
