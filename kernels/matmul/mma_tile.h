// One output tile of a matmul on 16-bit words with mma.sync. It has the interface of SimtTile.
//
// A thread block owns M x N outputs and a warp WarpM x WarpN of them. Slices of depth K pass
// through a ring of Stages buffers, in the order that they have in global memory: ldmatrix
// transposes for free. Both operands must have 16-byte vectors along their fastest axis.
#pragma once

#include "opkit/matmul/repack.h"
#include "opkit/tensor_cores.h"

namespace opkit {

template <class T, int Lines, int K, bool AlongK>
struct MmaPanel : SharedTile<T, AlongK ? Lines : K, AlongK ? K : Lines> {
  OPKIT_DEVICE auto lines() const {
    if constexpr (AlongK) {
      return this->template part<Lines>(0);
    } else {
      return this->transposed();
    }
  }

  // Values past `lines` and `depth` are zero.
  template <int Threads, class Source>
  OPKIT_DEVICE void fill(const Source& source, const T* from, int lines, int depth) const {
    static_assert(Source::kAccess == kVectors);
    const int rows = AlongK ? lines : depth, columns = AlongK ? depth : lines;
    if constexpr (Source::kGathers) {
      const auto row_at = [&](int row) { return from + source.offset(row, 0); };
      this->template gather<Threads>(row_at, from, rows, columns);
    } else {
      this->template load<Threads>(from, source.slow_stride(), rows, columns);
    }
  }
};

template <class T, Scheme How, int M, int N, int K, int WarpM, int WarpN, int Stages, bool AlongKA,
          bool AlongKB>
struct MmaTile {
  static constexpr int kM = M, kN = N, kK = K;
  static constexpr int kThreads = (M / WarpM) * (N / WarpN) * 32;

  using PanelA = MmaPanel<T, M, K, AlongKA>;
  using PanelB = MmaPanel<T, N, K, AlongKB>;
  static constexpr int kPlanes = planes(How), kPlane = PanelA::kSize + PanelB::kSize;
  static constexpr int kStage = kPlanes * kPlane, kSharedBytes = 2 * Stages * kStage;

  Accumulators<WarpM, WarpN> acc = {}, others = {};  // see join_thirds()
  const int top = threadIdx.x / 32 / (N / WarpN) * WarpM;
  const int left = threadIdx.x / 32 % (N / WarpN) * WarpN;

  template <class A, class B, class Next>
  OPKIT_DEVICE void accumulate(const A& a, const B& b, int rows, int columns, int steps,
                               Next next) {
    T* const ring = shared_memory<T>();
    const auto load = [&](int, int stage) {
      const Slice<T> slice = next();
      OPKIT_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        T* const to = ring + stage * kStage + plane * kPlane;
        const T* const from_a = slice.a + a.slow_stride() / kPlanes * plane;
        const T* const from_b = slice.b + b.slow_stride() / kPlanes * plane;
        PanelA{to}.template fill<kThreads>(a, from_a, rows, slice.depth);
        PanelB{to + PanelA::kSize}.template fill<kThreads>(b, from_b, columns, slice.depth);
      }
    };
    pipeline<Stages>(steps, load, [&](int, int stage) { multiply(ring + stage * kStage); });
  }

  template <class Write>
  OPKIT_DEVICE void drain(int rows, int columns, Write write) const {
    const auto total = [&](int i) {
      const float value = kPlanes > 1 ? join_thirds(acc.at[i], others.at[i]) : acc.at[i];
      return __builtin_bit_cast(Accumulator<How>, value);
    };
    OPKIT_UNROLL
    for (int slot = 0; slot < acc.kSlots; ++slot) {
      OPKIT_UNROLL
      for (int j = 0; j < WarpN / 8; ++j) {
        const int i = slot / 2 * acc.kStrip + 4 * j + slot % 2 * 2;
        const int r = top + acc.place(i).row, c = left + acc.place(i).column;
        if (r < rows && c < columns)
          write(r, c, Vector<Accumulator<How>, 2>{total(i), total(i + 1)}, columns - c);
      }
    }
  }

 private:
  OPKIT_DEVICE void multiply(T* stage) {
    const auto a = PanelA{stage}.lines().template part<WarpM>(top);
    const auto b = PanelB{stage + PanelA::kSize}.lines().template part<WarpN>(left);
    OPKIT_UNROLL
    for (int k = 0; k < K; k += 16) {
      Fragment from_a[kPlanes], from_b[WarpN / 16][kPlanes];
      OPKIT_UNROLL
      for (int j = 0; j < WarpN; j += 16) read<true>(from_b[j / 16], b, j, k);
      OPKIT_UNROLL
      for (int i = 0; i < WarpM; i += 16) {
        read<false>(from_a, a, i, k);
        OPKIT_UNROLL
        for (int j = 0; j < WarpN; j += 16)
          add(acc.fragment(i, j), others.fragment(i, j), from_a, from_b[j / 16]);
      }
    }
  }

  template <bool Right, class Lines>
  OPKIT_DEVICE static void read(Fragment (&planes)[kPlanes], Lines first, int line, int k) {
    OPKIT_UNROLL
    for (int i = 0; i < kPlanes; ++i)
      planes[i] = fragment_at<Right>(Lines{first.data + i * kPlane}, line, k);
  }

  OPKIT_DEVICE static void add(float* acc, float* others, const Fragment* a, const Fragment* b) {
    if constexpr (How == kThirds || kPromoted<How>) {
      float leading[Fragments::kValues] = {};
      Fragments::multiply<T, How>(leading, a[0], b[0]);
      OPKIT_UNROLL
      for (int i = 1; i < 7; ++i) {
        if (i / 3 + i % 3 < kPlanes) Fragments::multiply<T>(others, a[i / 3], b[i % 3]);
      }
      OPKIT_UNROLL
      for (int i = 0; i < Fragments::kValues; ++i) acc[i] += leading[i];
    } else {
      Fragments::multiply<T, How>(acc, a[0], b[0]);
    }
  }
};

}  // namespace opkit
