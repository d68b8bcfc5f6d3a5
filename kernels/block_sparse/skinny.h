// A few rows of x times block-sparse W, as in decoding, where only reading W takes time.
//
// A thread block computes 16 rows by N columns. Its waves share out the blocks of that column, and
// read their operands straight into registers. They add their sums in shared memory, in a fixed
// order, so that no second launch is needed.
#pragma once

#include "opkit/arch/async_copy.h"
#include "opkit/block_sparse/table.h"
#include "opkit/matmul/output.h"
#include "opkit/tensor_cores.h"

namespace opkit {

// Lines x K values of an operand, with zeros past `lines`. Each lane reads 16 bytes at a time. That
// puts k in another order, which is the same for both operands, and so changes no product.
template <int Lines, int K, bool Once = false, class T, class Index>
OPKIT_DEVICE auto read_operand(const T* corner, Index stride, int lines) {
  RegisterTile<T, Lines, K> tile;
  corner += threadIdx.x / Fragments::kFirstPeer % 4 * 8;
  OPKIT_UNROLL
  for (int i = 0; i < Lines / 16 * Fragments::kRows; ++i) {
    const int strip = i / Fragments::kRows, slot = i % Fragments::kRows;
    const int line = 16 * strip + Fragments::row(slot);
    OPKIT_UNROLL
    for (int k = 0; k < K; k += 32) {
      const auto* const from = reinterpret_cast<const uint32*>(corner + line * stride + k);
      Vector<uint32, 4> run = {};
      if (line < lines) run = Once ? load_once(from) : load_vector<4>(from);
      OPKIT_UNROLL
      for (int j = 0; j < 4; ++j)
        tile.fragments[strip][k / 16 + j / 2].at[j % 2 * Fragments::kRows + slot] = run.at[j];
    }
  }
  return tile;
}

template <int Block, int N, int K, int Waves, class X, class W, class Out, class Index>
OPKIT_DEVICE void skinny(const X& x, const W& w, const Out& out, const int32* table, Index m,
                         Index n) {
  constexpr int kStrips = Block / N, kSlices = Block / K, kPitch = N + 4;
  const auto header =
      load_uniform(reinterpret_cast<const ColumnHeader*>(table) + blockIdx.x / kStrips);
  const auto* const pairs = reinterpret_cast<const BlockPair*>(table + header.offset);
  const int wave = threadIdx.x / kWaveSize, strip = blockIdx.x % kStrips * N;
  const int top = 16 * blockIdx.y, rows = lesser<int>(m - top, 16);

  // The previous launch may still write W, but L2 stays coherent, so each wave can prefetch a
  // block. Whole columns would overflow L2 in a large layer.
  allow_next_launch();
  if (w.line_stride == Block && threadIdx.x % kWaveSize == 0 && wave < header.count) {
    prefetch_range(w.corner(pairs[wave].weight, strip, 0), 2 * N * Block);
  }
  BlockPair pair = pairs[lesser(wave / kSlices, header.count)];  // the table ends with a spare one
  await_previous_launch();

  Accumulators<16, N> acc = {};
  OPKIT_NO_UNROLL
  for (int i = wave; i < header.count * kSlices; i += Waves) {
    const int k = i % kSlices * K;
    const auto b = read_operand<N, K, true>(w.corner(pair.weight, strip, k), w.line_stride, N);
    const auto a =
        read_operand<16, K>(x.corner(0, top, Index(pair.input) * Block + k), x.line_stride, rows);
    pair = pairs[lesser((i + Waves) / kSlices, header.count)];
    OPKIT_UNROLL
    for (int j = 0; j < N / 16 * K / 16; ++j) {
      const int line = j % (N / 16) * 16, depth = j / (N / 16) * 16;
      Fragments::multiply<typename X::Element>(acc.fragment(0, line), fragment_at(a, 0, depth),
                                               fragment_at(b, line, depth));
    }
  }

  __shared__ __align__(16) float sums[Waves][16 * kPitch];
  acc.map([&](float sum, Place at) { return sums[wave][at.row * kPitch + at.column] = sum; });
  __syncthreads();
  for (int i = 2 * threadIdx.x; i < rows * N; i += 2 * Waves * kWaveSize) {
    Vector<float, 2> total = {};
    OPKIT_UNROLL
    for (const auto& own : sums) {
      const auto terms = load_vector<2>(own + i / N * kPitch + i % N);
      total.at[0] += terms.at[0], total.at[1] += terms.at[1];
    }
    const Index column = Index(header.column) * Block + strip + i % N;
    if (column < n) out.store(0, top + i / N, column, total, saturate(n - column));
  }
}

}  // namespace opkit
