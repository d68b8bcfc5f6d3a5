// One output tile of a matmul on the FMA units: the loop that dense and block-sparse kernels share.
//
// A thread block owns M x N outputs, a group of 32 threads WarpM x WarpN of them, and a thread a
// lattice of 4 x 4 patches in registers. Slices of depth K pass through a ring of Stages buffers in
// shared memory. Every instruction that is not an FMA takes an FMA's issue slot, hence the wide
// reads, the copies that bypass registers, and bounds checks only in slices that cross an edge.
#pragma once

#include "opkit/matmul/simt_panel.h"

#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
#define OPKIT_PACKED_FMA
#endif

namespace opkit {

// The accumulators and shared memory are of type Acc, which is float, double or int32.
template <class Acc, int M, int N, int K, int WarpM, int WarpN, int LanesM, int Stages,
          Route RouteA, Route RouteB>
struct SimtTile {
  static constexpr int kM = M, kN = N, kK = K;
  static constexpr int kThreads = (M / WarpM) * (N / WarpN) * 32;
  static constexpr int kLanesN = 32 / LanesM;
  static constexpr int kRows = WarpM / LanesM, kColumns = WarpN / kLanesN;  // of one thread

  using PanelA = Panel<Acc, M, K, LanesM, kRows, RouteA>;
  using PanelB = Panel<Acc, N, K, kLanesN, kColumns, RouteB>;
  static constexpr int kStage = PanelA::kSize + PanelB::kSize;
  static constexpr int kSharedBytes =
      sizeof(Acc) * greater(Stages * kStage, kThreads* PanelA::kRun* kColumns);

  Acc acc[kRows][kColumns] = {};
  int row, column;  // this thread's first, within the tile

  // Lanes go in 2 x 2 squares: a 16-byte read costs half when neighbouring lanes share it.
  OPKIT_DEVICE SimtTile() {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int lane_m = lane / 2 % 2 + lane / (2 * kLanesN) * 2;
    const int lane_n = lane % 2 + lane / 4 % (kLanesN / 2) * 2;
    row = warp / (N / WarpN) * WarpM + lane_m * PanelA::kRun;
    column = warp % (N / WarpN) * WarpN + lane_n * PanelB::kRun;
  }

  // Adds the products of `steps` slices, which `next()` gives in order. Only the first `rows` and
  // `columns` of the tile exist.
  template <class A, class B, class Next>
  OPKIT_DEVICE void accumulate(const A& a, const B& b, int rows, int columns, int steps,
                               Next next) {
    if (steps == 0) return;
    Acc* const ring_a = shared_memory<Acc>();
    Acc* const ring_b = ring_a + PanelA::kSize;
    const auto advance = [](int stage) {
      return stage == (Stages - 1) * kStage ? 0 : stage + kStage;
    };

    typename PanelA::template Filler<kThreads, A> fill_a;
    typename PanelB::template Filler<kThreads, B> fill_b;
    int filling = 0, unfetched = steps;
    const auto start_fill = [&] {
      if (unfetched-- > 0) {
        const auto slice = next();
        if (rows >= M && columns >= N && slice.depth >= K) {
          fill_a.template start<false>(ring_a + filling, a, slice.a, M, K);
          fill_b.template start<false>(ring_b + filling, b, slice.b, N, K);
        } else {
          fill_a.template start<true>(ring_a + filling, a, slice.a, rows, slice.depth);
          fill_b.template start<true>(ring_b + filling, b, slice.b, columns, slice.depth);
        }
      }
      commit_copies();
    };
    const auto finish_fill = [&] {
      fill_a.finish(ring_a + filling), fill_b.finish(ring_b + filling);
      filling = advance(filling);
    };
    OPKIT_NO_UNROLL
    for (int i = 0; i < Stages - 1; ++i) start_fill(), finish_fill();
    wait_copies<Stages - 2>();
    __syncthreads();

    const Acc* const lane_a = ring_a + PanelA::offset(row, 0);
    const Acc* const lane_b = ring_b + PanelB::offset(column, 0);
    typename PanelA::Fragment from_a[2];
    typename PanelB::Fragment from_b[2];
    from_a[0].read(lane_a, 0);
    from_b[0].read(lane_b, 0);

    int reading = 0;
    OPKIT_NO_UNROLL
    for (int left = steps; left > 0; --left) {
      start_fill();
      OPKIT_UNROLL
      for (int k = 0; k < K; ++k) {
        // Fragments are read one k ahead, so the barrier comes before a slice's last product.
        if (k == K - 1) {
          finish_fill();
          wait_copies<Stages - 2>();
          __syncthreads();
          if (left > 1) reading = advance(reading);
        }
        constexpr int kA = PanelA::kDepth, kB = PanelB::kDepth;
        const int ahead = (k + 1) % K;
        if (ahead % kA == 0) from_a[ahead / kA % 2].read(lane_a + reading, ahead);
        if (ahead % kB == 0) from_b[ahead / kB % 2].read(lane_b + reading, ahead);
        multiply(from_a[k / kA % 2].at[k % kA], from_b[k / kB % 2].at[k % kB]);
      }
    }
  }

  // Calls `write(row, column, accumulators, count)` for each run inside `rows` x `columns`. A loop
  // cannot index registers, so the accumulators pass through shared memory. That keeps the code
  // small and quick to compile.
  template <class Write>
  OPKIT_DEVICE void drain(int rows, int columns, Write write) const {
    constexpr int kHeight = PanelA::kRun, kRun = PanelB::kRun;
    Acc* const own = shared_memory<Acc>() + threadIdx.x;
    __syncthreads();
    OPKIT_UNROLL
    for (int top = 0; top < kRows; top += kHeight) {
      OPKIT_UNROLL
      for (int i = 0; i < kHeight * kColumns; ++i) {
        own[i * kThreads] = acc[top + i / kColumns][i % kColumns];
      }
      OPKIT_NO_UNROLL
      for (uint32 i = 0; i < kHeight * kColumns; i += kRun) {
        const int r = row + PanelA::line(top) + i / kColumns;
        const int c = column + PanelB::line(i % kColumns);
        Vector<Acc, kRun> run;
        OPKIT_UNROLL
        for (int j = 0; j < kRun; ++j) run.at[j] = own[(i + j) * kThreads];
        if (r < rows && c < columns) write(r, c, run, columns - c);
      }
    }
  }

 private:
  // The zigzag lets each FMA reuse an operand of the one before: the register file delivers only
  // two a cycle.
  OPKIT_DEVICE void multiply(const Acc (&a)[kRows], const Acc (&b)[kColumns]) {
#ifdef OPKIT_PACKED_FMA
    if constexpr (kSame<Acc, float> && kColumns % 2 == 0) return multiply_pairs(a, b);
#endif
    constexpr bool kByRows = RouteA == kUnturned || (RouteB != kUnturned && kColumns >= kRows);
    constexpr int kOuter = kByRows ? kRows : kColumns, kInner = kByRows ? kColumns : kRows;
    OPKIT_UNROLL
    for (int outer = 0; outer < kOuter; ++outer) {
      OPKIT_UNROLL
      for (int step = 0; step < kInner; ++step) {
        const int inner = outer % 2 ? kInner - 1 - step : step;
        const int i = kByRows ? outer : inner, j = kByRows ? inner : outer;
        acc[i][j] = multiply_add(a[i], b[j], acc[i][j]);
      }
    }
  }

#ifdef OPKIT_PACKED_FMA
  // v_pk_fma_f32 does two FMAs, each rounded as usual, in the time of one.
  OPKIT_DEVICE void multiply_pairs(const Acc (&a)[kRows], const Acc (&b)[kColumns]) {
    using Pair = float __attribute__((ext_vector_type(2)));
    OPKIT_UNROLL
    for (int at = 0; at < kRows * kColumns; at += 2) {
      const int i = at / kColumns, j = at % kColumns;
      const Pair old = {acc[i][j], acc[i][j + 1]};
      const Pair added = __builtin_elementwise_fma(Pair(a[i]), Pair{b[j], b[j + 1]}, old);
      acc[i][j] = added.x, acc[i][j + 1] = added.y;
    }
  }
#endif
};

}  // namespace opkit
