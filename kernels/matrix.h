// The operands of a matmul as kernels see them, and the order in which blocks take output tiles.
//
// Both factors are described alike: a `line` is a row of A or a column of B, and k runs along it.
#pragma once

#include "opkit/divisor.h"
#include "opkit/dtypes.h"

namespace opkit {

// How the fastest axis of a matrix may be walked.
enum Access {
  kStrided,     // any stride
  kContiguous,  // stride 1
  kVectors,     // stride 1, and every run starts on a 16-byte boundary
};

template <class T, class Index, bool AlongK, Access How>
struct Factor {
  using Element = T;
  static constexpr bool kAlongK = AlongK;  // k is the fastest axis
  static constexpr Access kAccess = How;

  const T* data;
  Index batch_stride, line_stride, k_stride;

  OPKIT_DEVICE Index fast_stride() const {
    return How != kStrided ? 1 : AlongK ? k_stride : line_stride;
  }
  OPKIT_DEVICE Index slow_stride() const { return AlongK ? line_stride : k_stride; }

  OPKIT_DEVICE Index offset(Index line, Index k) const {
    return (AlongK ? line : k) * slow_stride() + (AlongK ? k : line) * fast_stride();
  }
};

// The corners of a slice of A and of B, and how many values of k exist from there on.
template <class T>
struct Slice {
  const T *a, *b;
  int depth;
};
template <class T>
Slice(const T*, const T*, int) -> Slice<T>;

// Walks a tile along `depth` values of k of two dense factors, from the given corners on.
template <class Tile, class A, class B, class T, class Index>
OPKIT_DEVICE void accumulate_dense(Tile& tile, const A& a, const T* next_a, const B& b,
                                   const T* next_b, int rows, int columns, Index depth) {
  tile.accumulate(a, b, rows, columns, int((depth + Tile::kK - 1) / Tile::kK), [&] {
    const Slice slice = {next_a, next_b, saturate(depth)};
    next_a += a.offset(0, Tile::kK), next_b += b.offset(0, Tile::kK), depth -= Tile::kK;
    return slice;
  });
}

OPKIT_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
OPKIT_DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }

// Which tile a block computes. The grid is one-dimensional, since y and z end at 65535. Blocks
// sweep bands of `band` tile rows, column by column, so those that run together share data in L2.
struct TileGrid {
  Divisor<int32> layer_tiles, band_tiles, band, last_band;
  int32 full_bands;

  struct Place {
    int32 layer, row, column;
  };

  OPKIT_DEVICE Place place(int32 block) const {
    const int32 tile = layer_tiles.remainder(block);
    const int32 above = band_tiles.quotient(tile), rest = band_tiles.remainder(tile);
    const Divisor<int32> height = above < full_bands ? band : last_band;
    return {layer_tiles.quotient(block), above * band.value + height.remainder(rest),
            height.quotient(rest)};
  }
};

}  // namespace opkit
