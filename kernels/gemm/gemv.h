// Float32 matmul with at most four rows, which is bound by reading B once.
//
// Nothing of B is reused, so it goes straight to registers. A block covers N columns and K values
// of k at a time, each thread a 4 x 4 patch of them, with neighbouring threads along B's fastest
// axis. At the end, threads that share columns add up their accumulators in shared memory.
#pragma once

#include "opkit/arch/async_copy.h"
#include "opkit/matmul/split_k.h"

namespace opkit {

// Lines x 4 values of an operand, starting at `from`. With Edge, values past `lines` and `depth`
// are zero. What is read only Once stays out of L1.
template <int Lines, bool Once>
struct Patch {
  float at[Lines][4];

  template <bool Edge, class Source>
  OPKIT_DEVICE void read(const Source& source, const float* from, int lines, int depth) {
    constexpr bool kAlongK = Source::kAlongK;
    if constexpr (!Edge && Source::kAccess == kVectors && (kAlongK || Lines == 4)) {
      OPKIT_UNROLL
      for (int slow = 0; slow < Lines; ++slow) {
        const float* const first = from + slow * source.slow_stride();
        const auto run = Once ? stream_in(first, 4) : load_vector<4>(first);
        OPKIT_UNROLL
        for (int i = 0; i < 4; ++i) (kAlongK ? at[slow][i] : at[i][slow]) = run.at[i];
      }
    } else {
      OPKIT_UNROLL
      for (int i = 0; i < Lines * 4; ++i) {
        const int line = i / 4, k = i % 4;
        at[line][k] = !Edge || (line < lines && k < depth) ? from[source.offset(line, k)] : 0;
      }
    }
  }
};

template <int M, int N, int K>
struct GemvTile {
  static constexpr int kM = M, kN = N, kK = K;
  static constexpr int kThreads = (N / 4) * (K / 4);

  Vector<float, 4> acc[M] = {};

  // Adds Count patches, K apart. All are read before any is used, to keep more loads in flight.
  template <bool Edge, int Count, class A, class B>
  OPKIT_DEVICE void add(const A& a, const float*& next_a, const B& b, const float*& next_b,
                        int columns, int depth) {
    Patch<M, false> from_a[Count];
    Patch<4, true> from_b[Count];
    OPKIT_UNROLL
    for (int p = 0; p < Count; ++p) {
      from_a[p].template read<Edge>(a, next_a, M, depth);
      from_b[p].template read<Edge>(b, next_b, columns, depth);
      next_a += a.offset(0, K), next_b += b.offset(0, K);
    }
    OPKIT_UNROLL
    for (int i = 0; i < Count * M * 16; ++i) {
      const int p = i / (M * 16), k = i / (M * 4) % 4, row = i / 4 % M, column = i % 4;
      float& to = acc[row].at[column];
      to = fmaf(from_a[p].at[row][k], from_b[p].at[column][k], to);
    }
  }
};

template <class Tile, class A, class B, class Out, class Index>
OPKIT_DEVICE void simt_gemv(const A& a, const B& b, const Out& out,
                            const TileScheduler<Index>& scheduler) {
  constexpr int M = Tile::kM, N = Tile::kN, K = Tile::kK;
  constexpr int kAlongN = N / 4, kAlongK = K / 4;
  const int lane_n = B::kAlongK ? threadIdx.x / kAlongK : threadIdx.x % kAlongN;
  const int lane_k = B::kAlongK ? threadIdx.x % kAlongK : threadIdx.x / kAlongN;
  const auto task = scheduler.template task<M, N>(blockIdx.x);
  const Index column = task.left + lane_n * 4, first = task.first + lane_k * 4;
  const int columns = saturate(task.right - column);

  const float* next_a = a.corner(task.batch, 0, first);
  const float* next_b = b.corner(task.batch, column, first);
  Index depth = columns > 0 ? task.depth - lane_k * 4 : 0;
  allow_next_launch();
  Tile tile;
  if (columns >= 4) {
    OPKIT_NO_UNROLL
    for (; depth >= K + 4; depth -= 2 * K) tile.template add<false, 2>(a, next_a, b, next_b, 4, 4);
    if (depth >= 4) tile.template add<false, 1>(a, next_a, b, next_b, 4, 4), depth -= K;
  }
  OPKIT_NO_UNROLL
  for (; depth > 0; depth -= K) {
    tile.template add<true, 1>(a, next_a, b, next_b, columns, saturate(depth));
  }

  constexpr int kThreads = kAlongN * kAlongK, kApart = B::kAlongK ? 1 : kAlongN;
  auto* const own = shared_memory<Vector<float, 4>>() + threadIdx.x;
  for (int half = kAlongK / 2; half > 0; half /= 2) {
    OPKIT_UNROLL
    for (int row = 0; row < M; ++row) {
      if (lane_k >= half && lane_k < 2 * half) own[row * kThreads] = tile.acc[row];
    }
    __syncthreads();
    if (lane_k >= half) continue;
    OPKIT_UNROLL
    for (int row = 0; row < M; ++row) {
      const auto other = own[row * kThreads + half * kApart];
      OPKIT_UNROLL
      for (int i = 0; i < 4; ++i) tile.acc[row].at[i] += other.at[i];
    }
  }
  if (lane_k > 0 || columns <= 0) return;
  OPKIT_UNROLL
  for (int row = 0; row < M; ++row) out.store(task.layer, row, column, tile.acc[row], columns);
}

}  // namespace opkit
