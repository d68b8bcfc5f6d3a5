// What the dense Hopper kernel needs for grouped products, beside their schedulers: operands that
// end with a group or are gathered, and a writer of gated activations.
#pragma once

#include "opkit/gemm/hopper.h"
#include "opkit/grouped/gated.h"
#include "opkit/grouped/scheduler.h"

namespace opkit {

// An operand whose k is its slow axis, and must read as zero past a group's end. The map has that
// axis twice: y runs over 64 rows, starting from any row z. A short box starts at a negative y,
// where TMA gives zeros. That moves both operands' values along k alike, which changes no product.
struct WindowMap : TensorMap {};

OPKIT_DEVICE BoxPlace place_in(const WindowMap&, BoxPlace at, const TileTask<int32>& task) {
  return {at.line, lesser(0, task.first + task.depth - at.k - 64), at.k};
}

// A tile of N lines takes half of them from each half of the matrix.
template <int N>
struct HalvesMap : TensorMap {
  int32 half;
};

template <int N>
OPKIT_DEVICE BoxPlace place_in(const HalvesMap<N>& map, BoxPlace at, const TileTask<int32>& task) {
  const int n = at.line - task.left;
  return {task.left / 2 + (n < N / 2 ? n : n - N / 2 + map.half), at.k, at.layer};
}

// TMA cannot gather, so a warp copies the rows: eight lanes each, 16 bytes a lane. A lane keeps the
// offsets of all its rows, since finding them anew would take most of the time that the ring gives.
// k must be a multiple of a step's, and the matrix smaller than 4 GiB.
template <class T, class Index, int M>
class Gatherer<GatheredOperand<T, Index, kVectors>, M> {
  using Operand = GatheredOperand<T, Index, kVectors>;
  using Slab = Box<M, 64, true>;

 public:
  static constexpr bool kUsed = true;

  OPKIT_DEVICE Gatherer(const Operand& a, const TileTask<int32>& task) : a_(a) {
    OPKIT_UNROLL
    for (int i = 0; i < M / 4; ++i) {
      const int line = lesser(task.top + 4 * i + line_, greater(task.bottom - 1, 0));
      offsets_[i] = 2 * uint32(a.offset(line, k_));
    }
  }

  // Starts the copies of 64 values of k, to so many bytes into shared memory.
  OPKIT_DEVICE void start(uint32 to, int first) const {
    const char* const from = reinterpret_cast<const char*>(a_.data + first);
    OPKIT_UNROLL
    for (int i = 0; i < M / 4; ++i) {
      const uint32 at = to + Slab::swizzled(Slab::offset(i % 2 * 4 + line_, k_));
      copy_async<16>(shared_memory<char>() + at + Slab::offset(i / 2 * 8, 0), from + offsets_[i]);
    }
  }

 private:
  const Operand& a_;
  const int line_ = threadIdx.x % 32 / 8, k_ = threadIdx.x % 8 * 8;
  uint32 offsets_[M / 4];  // in bytes
};

// Writes 64 columns of results at a time, from 128 of accumulators.
template <class Function, class Out, int Outs, class T, bool Interleaved, bool Biased, int N,
          int Buffers>
struct TaskWriter<GatedOutput<Function, Out, Outs, T, Interleaved, Biased>, 1, N, Buffers, true>
    : TileWriter<1, 64, 64, Buffers, true> {
  using TileWriter<1, 64, 64, Buffers, true>::TileWriter;

  template <class Gated>
  OPKIT_DEVICE void write_task(const Gated& out, const float* acc, const TileTask<int32>& task,
                               int top) {
    OPKIT_UNROLL
    for (int piece = 0; piece < N / 128; ++piece) {
      const int left = task.left / 2 + 64 * piece;
      float values[3][32];  // results, gate and up
      OPKIT_UNROLL
      for (int i = 0; i < 32; i += 2) {
        OPKIT_UNROLL
        for (int up = 0; up < 2; ++up) {
          float* const pair = values[1 + up] + i;
          if constexpr (Interleaved) {
            const float* const from = acc + 64 * piece + i / 4 * 8 + i % 4 + up;
            regroup(from[0], from[4], pair);
          } else {
            const float* const from = acc + up * N / 4 + 32 * piece + i;
            pair[0] = from[0], pair[1] = from[1];
          }
        }
        OPKIT_UNROLL
        for (int j = i; j < i + 2; ++j) {
          const int column = left + j / 4 * 8 + threadIdx.x % 4 * 2 + j % 2;
          values[0][j] = out.activate(task.layer, column, values[1][j], values[2][j]);
        }
      }
      OPKIT_UNROLL
      for (int i = 0; i < Outs; ++i) {
        this->write(out.outs[i], values[i], 0, top, [&](int n) { return left + n; }, task.bottom);
      }
    }
  }

 private:
  // Lane q of four has columns q and 4 + q, and gets 2q and 2q + 1, as stmatrix wants them.
  OPKIT_DEVICE static void regroup(float low, float high, float* pair) {
    const int q = threadIdx.x % 4, owner = threadIdx.x % 32 - q + q % 2 * 2 + q / 2;
    const float first = __shfl_sync(~0u, q % 2 ? high : low, owner);
    const float second = __shfl_sync(~0u, q % 2 ? low : high, owner ^ 1);
    pair[0] = q < 2 ? first : second, pair[1] = q < 2 ? second : first;
  }
};

}  // namespace opkit
