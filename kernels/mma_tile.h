// One output tile of a matmul on 16-bit floats with mma.sync. It is used as SimtTile is.
//
// A block owns M x N outputs and a warp WarpM x WarpN of them. Slices of depth K pass through a
// ring of Stages buffers, in the order that they have in global memory: ldmatrix transposes for
// free. Both factors must have 16-byte vectors along their fastest axis.
#pragma once

#include "opkit/mma.h"

namespace opkit {

template <int Lines, int K, bool AlongK>
struct MmaPanel {
  static constexpr int kFast = AlongK ? K : Lines, kSlow = AlongK ? Lines : K;
  static constexpr int kPitch = kFast + 8;  // puts a fragment's eight rows into different banks
  static constexpr int kSize = kSlow * kPitch;

  OPKIT_DEVICE static constexpr int offset(int line, int k) {
    return AlongK ? line * kPitch + k : k * kPitch + line;
  }

  // All past `lines` and `depth` becomes zero.
  template <int Threads, class Source, class T>
  OPKIT_DEVICE static void fill(T* panel, const Source& source, const T* from, int lines,
                                int depth) {
    static_assert(Source::kAccess == kVectors);
    constexpr int kAcross = kFast / 8, kDown = Threads / kAcross;
    const int fast = threadIdx.x % kAcross * 8, slow = threadIdx.x / kAcross;
    const int left = (AlongK ? depth : lines) - fast, slow_left = (AlongK ? lines : depth) - slow;
    const int bytes = left >= 8 ? 16 : left > 0 ? 2 * left : 0;
    if (kDown > kSlow && slow >= kSlow) return;
    from += slow * source.slow_stride() + fast;
    OPKIT_UNROLL
    for (int s = 0; s < kSlow; s += kDown, from += kDown * int64(source.slow_stride())) {
      copy_async<16>(panel + (slow + s) * kPitch + fast, from, s < slow_left ? bytes : 0);
    }
  }
};

template <class T, Scheme How, int M, int N, int K, int WarpM, int WarpN, int Stages, bool AlongKA,
          bool AlongKB>
struct MmaTile {
  static constexpr int kM = M, kN = N, kK = K;
  static constexpr int kThreads = (M / WarpM) * (N / WarpN) * 32;

  using PanelA = MmaPanel<M, K, AlongKA>;
  using PanelB = MmaPanel<N, K, AlongKB>;
  static constexpr int kPlanes = planes(How), kPlane = PanelA::kSize + PanelB::kSize;
  static constexpr int kStage = kPlanes * kPlane, kSharedBytes = 2 * Stages * kStage;

  float sum[WarpM / 16][WarpN / 8][4] = {};
  float others[WarpM / 16][WarpN / 8][4] = {};  // see join_thirds()
  const int top = threadIdx.x / 32 / (N / WarpN) * WarpM;
  const int left = threadIdx.x / 32 % (N / WarpN) * WarpN;

  template <class A, class B, class Next>
  OPKIT_DEVICE void accumulate(const A& a, const B& b, int rows, int columns, int steps,
                               Next next) {
    T* const ring = shared_memory<T>();
    OPKIT_NO_UNROLL
    for (int step = 1 - Stages; step < steps; ++step) {
      if (step >= 0) wait_copies<Stages - 2>(), __syncthreads();
      if (const int ahead = step + Stages - 1; ahead < steps) {
        const Slice<T> slice = next();
        OPKIT_UNROLL
        for (int plane = 0; plane < kPlanes; ++plane) {
          T* const to = ring + ahead % Stages * kStage + plane * kPlane;
          const T* const from_a = slice.a + a.slow_stride() / kPlanes * plane;
          const T* const from_b = slice.b + b.slow_stride() / kPlanes * plane;
          PanelA::template fill<kThreads>(to, a, from_a, rows, slice.depth);
          PanelB::template fill<kThreads>(to + PanelA::kSize, b, from_b, columns, slice.depth);
        }
      }
      commit_copies();
      if (step >= 0) multiply(ring + step % Stages * kStage);
    }
  }

  template <class Write>
  OPKIT_DEVICE void drain(int rows, int columns, Write write) const {
    const int lane = threadIdx.x % 32;
    OPKIT_UNROLL
    for (int i = 0; i < WarpM / 8; ++i) {
      OPKIT_UNROLL
      for (int j = 0; j < WarpN / 8; ++j) {
        const int r = top + i * 8 + lane / 4, c = left + j * 8 + lane % 4 * 2;
        const auto total = [&](int half) {
          const float leading = sum[i / 2][j][i % 2 * 2 + half];
          return kPlanes > 1 ? join_thirds(leading, others[i / 2][j][i % 2 * 2 + half]) : leading;
        };
        if (r < rows && c < columns) write(r, c, Vector<float, 2>{total(0), total(1)}, columns - c);
      }
    }
  }

 private:
  OPKIT_DEVICE void multiply(const T* stage) {
    const FragmentRow<AlongKA> row_a;
    const FragmentRow<AlongKB> row_b;
    const T* const lane_a = stage + PanelA::offset(top + row_a.line, row_a.k);
    const T* const lane_b = stage + PanelA::kSize + PanelB::offset(left + row_b.line, row_b.k);
    OPKIT_UNROLL
    for (int k = 0; k < K; k += 16) {
      Fragment from_a[kPlanes], from_b[WarpN / 16][kPlanes];
      OPKIT_UNROLL
      for (int j = 0; j < WarpN / 16; ++j)
        read<AlongKB>(from_b[j], lane_b + PanelB::offset(16 * j, k));
      OPKIT_UNROLL
      for (int i = 0; i < WarpM / 16; ++i) {
        read<AlongKA>(from_a, lane_a + PanelA::offset(16 * i, k));
        OPKIT_UNROLL
        for (int j = 0; j < WarpN / 8; ++j)
          add(sum[i][j], others[i][j], from_a, from_b[j / 2], j % 2);
      }
    }
  }

  template <bool AlongK>
  OPKIT_DEVICE static void read(Fragment (&planes)[kPlanes], const T* row) {
    OPKIT_UNROLL
    for (int i = 0; i < kPlanes; ++i) planes[i] = load_fragment<AlongK>(row + i * kPlane);
  }

  OPKIT_DEVICE static void add(float (&sum)[4], float (&others)[4], const Fragment* a,
                               const Fragment* b, int half) {
    const auto product = [&](float (&to)[4], int i, int j) {
      mma<T, How>(to, a[i], b[j].at[half], b[j].at[half + 2]);
    };
    if constexpr (How == kThirds) {
      float leading[4] = {};
      product(leading, 0, 0);
      OPKIT_UNROLL
      for (int i = 1; i < 7; ++i) {
        if (i / 3 + i % 3 < 3) product(others, i / 3, i % 3);
      }
      OPKIT_UNROLL
      for (int i = 0; i < 4; ++i) sum[i] += leading[i];
    } else {
      product(sum, 0, 0);
    }
  }
};

}  // namespace opkit
