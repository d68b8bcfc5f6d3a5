// The operands of a matmul as kernels see them, and the order in which blocks take output tiles.
//
// Both factors are described alike: a `line` is a row of A or a column of B, and k runs along it.
#pragma once

#include "opkit/portable.h"

namespace opkit {

// How the fastest axis of a matrix may be walked.
enum Access {
  kStrided,     // any stride
  kContiguous,  // stride 1
  kVectors,     // stride 1, and every run starts on a 16-byte boundary
};

template <class T, class Index, bool AlongK, Access How>
struct Factor {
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

// Receives finished sums, and writes alpha * sum + beta * (what was there).
template <class T, class Index, Access How>
struct Product {
  T* data;
  Index batch_stride, row_stride, column_stride;
  float alpha, beta;

  // Writes the first `count` of N sums along a row. `column` is a multiple of N.
  template <int N>
  OPKIT_DEVICE void store(Index batch, Index row, Index column, Vector<T, N> sum, int count) const {
    const Index step = How == kStrided ? column_stride : 1;
    T* to = data + batch * batch_stride + row * row_stride + column * step;
    if (How == kVectors && count >= N) {
      OPKIT_UNROLL
      for (int i = 0; i < N; ++i) sum.at[i] *= alpha;
      if (beta != 0) {
        const auto old = load_vector<N>(to);
        OPKIT_UNROLL
        for (int i = 0; i < N; ++i) sum.at[i] = fmaf(beta, old.at[i], sum.at[i]);
      }
      store_vector(to, sum);
      return;
    }
    OPKIT_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i >= count) break;
      const T scaled = alpha * sum.at[i];
      to[i * step] = beta != 0 ? fmaf(beta, to[i * step], scaled) : scaled;
    }
  }
};

// Which tile a block computes. The grid is one-dimensional, since y and z end at 65535. Blocks
// sweep bands of `band` tile rows, column by column, so those that run together share data in L2.
struct TileGrid {
  uint32 rows, columns, band;

  struct Place {
    uint32 layer, row, column;
  };

  OPKIT_DEVICE Place place(uint32 block) const {
    const uint32 layer = block / (rows * columns), tile = block % (rows * columns);
    const uint32 first = tile / (band * columns) * band, rest = tile % (band * columns);
    const uint32 height = lesser(band, rows - first);
    return {layer, first + rest % height, rest / height};
  }
};

}  // namespace opkit
