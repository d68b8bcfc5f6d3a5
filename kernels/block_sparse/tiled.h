// Block-sparse matmul for any square block, on a SimtTile, an MmaTile or an MfmaTile.
//
// block_sparse: a thread block computes rows of x against one column of W's blocks, or a strip of
// it when they are wider than the tile. A table built on the host lists that column's blocks, so
// the tile loop is the dense one, fed with the slices that the table names. Absent blocks are never
// read. With splits, each layer of the grid takes one segment of every column.
//
// sampled: a thread block computes one block of a dense product, or a tile of it.
#pragma once

#include "opkit/block_sparse/table.h"
#include "opkit/matmul/split_k.h"

namespace opkit {

// A block has a Depth of so many elements along k: half its side, if they are pairs of values.
template <class Tile, int Block, int Depth, class X, class W, class Out, class Index>
OPKIT_DEVICE void block_sparse(const X& x, const W& w, const Out& out, const int32* table,
                               const GemmShape<Index>& shape, const TileGrid& grid) {
  constexpr int kStrips = (Block + Tile::kN - 1) / Tile::kN;
  constexpr int kSlices = (Depth + Tile::kK - 1) / Tile::kK;
  const auto place = grid.place(blockIdx.x);
  const auto header =
      load_uniform(reinterpret_cast<const ColumnHeader*>(table) + place.column / kStrips);
  const int strip = place.column % kStrips * Tile::kN;
  const Index top = Index(place.row) * Tile::kM, left = Index(header.column) * Block + strip;
  const int rows = saturate(shape.m - top);
  const int columns = lesser(saturate(shape.n - left), Block - strip);
  if (columns <= 0) return;
  const int share = (header.count + int(shape.splits) - 1) / int(shape.splits);
  const int first = lesser(int(place.layer) * share, header.count);

  // Each pair is prefetched one sparse block ahead, so the table ends with a spare pair.
  const auto* pairs = reinterpret_cast<const BlockPair*>(table + header.offset) + first;
  BlockPair pair = load_uniform(pairs);
  int done = 0;
  allow_next_launch();
  Tile tile;
  tile.accumulate(x, w, rows, columns, lesser(share, header.count - first) * kSlices, [&] {
    const Index k = Index(pair.input) * Depth + done;
    const Slice slice = {x.corner(0, top, k), w.corner(pair.weight, strip, done),
                         lesser(saturate(shape.k - k), Depth - done)};
    done += Tile::kK;
    if (done >= Depth) done = 0, pair = load_uniform(++pairs);
    return slice;
  });
  tile.drain(rows, columns, [&](int row, int column, auto acc, int count) {
    out.store(place.layer, top + row, left + column, acc, count);
  });
}

// The table has each sparse block's row and column. Each layer of the grid computes one of them.
template <class Tile, int Block, class A, class B, class Out, class Index>
OPKIT_DEVICE void sampled(const A& a, const B& b, const Out& out, const int32* table,
                          const GemmShape<Index>& shape, const TileGrid& grid) {
  const auto place = grid.place(blockIdx.x);
  const int down = place.row * Tile::kM, across = place.column * Tile::kN;
  const Index top = Index(table[2 * int64(place.layer)]) * Block + down;
  const Index left = Index(table[2 * int64(place.layer) + 1]) * Block + across;
  const int rows = lesser(saturate(shape.m - top), Block - down);
  const int columns = lesser(saturate(shape.n - left), Block - across);

  Tile tile;
  accumulate_dense(tile, a, a.corner(0, top, 0), b, b.corner(0, left, 0), rows, columns, shape.k);
  tile.drain(Block - down, Block - across, [&](int row, int column, auto acc, int count) {
    // The padding of a ragged block is zero, even if the operands hold a NaN.
    OPKIT_UNROLL
    for (int i = 0; i < sizeof(acc) / sizeof(acc.at[0]); ++i) {
      if (row >= rows || column + i >= columns) acc.at[i] = 0;
    }
    out.store(place.layer, down + row, across + column, acc, count);
  });
}

}  // namespace opkit
