// One output tile of a matmul on AMD's matrix cores. It has the interface of SimtTile.
//
// A thread block owns M x N outputs and a wave WaveM x WaveN of them, as repeats of a wave tile of
// UnitM rows. A wave computes their transpose, B' A', because MfmaFragments broadcasts the right
// operand to an instruction's blocks, and it is A that has few lines in a skinny product.
//
// While one slice of depth K is multiplied, the next goes from registers to LDS, and the one after
// that is loaded. With two Stages, slices alternate between two buffers. With one, a second barrier
// frees the buffer halfway, and twice as many thread blocks fit in LDS to fill each other's waits.
#pragma once

#include "opkit/matmul/mfma_panel.h"
#include "opkit/tensor_cores.h"

namespace opkit {

template <class Op, int M, int N, int K, int WaveM, int WaveN, int UnitM, int Pack, int Stages,
          bool AlongKA, bool AlongKB>
struct MfmaTile {
  using T = typename Op::Element;
  using Lanes = MfmaFragments<Op, UnitM, Pack>;
  static constexpr int kM = M, kN = N, kK = K;
  static constexpr int kWaves = (M / WaveM) * (N / WaveN), kThreads = kWaves * 64;
  static_assert(K % Lanes::kK == 0 && (Stages == 1 || Stages == 2));

  using PanelA = MfmaPanel<T, M, K, Pack, kThreads, AlongKA>;
  using PanelB = MfmaPanel<T, N, K, Pack, kThreads, AlongKB>;
  static constexpr int kStage = PanelA::kSize + PanelB::kSize;
  static constexpr int kStrip = Op::kSize * WaveN;  // the accumulators that a wave drains at a time
  static constexpr int kSharedBytes =
      greater<int>(Stages * kStage * sizeof(T), 4 * kWaves * kStrip);

  Accumulators<WaveN, WaveM, Lanes> acc = {};
  const uint32 lane = threadIdx.x % 64, wave = threadIdx.x / 64;
  const uint32 top = wave / (N / WaveN) * WaveM, left = wave % (N / WaveN) * WaveN;

  template <class A, class B, class Next>
  OPKIT_DEVICE void accumulate(const A& a, const B& b, int rows, int columns, int steps,
                               Next next) {
    if (steps == 0) return;
    Pipeline<A, B> pipeline = {{a, rows}, {b, columns}};
    pipeline.slice = next(), pipeline.template prefetch<false>();
    pipeline.slice.depth = 0;
    if (steps > 1) pipeline.slice = next();
    pipeline.template prefetch<true>();
    OPKIT_NO_UNROLL
    for (; steps > 2; --steps) step<true>(pipeline, next);
    OPKIT_NO_UNROLL
    for (; steps > 0; --steps) step<false>(pipeline, next);
  }

  // A lane holds parts of output columns, so each wave transposes them in LDS into runs along rows.
  template <class Write>
  OPKIT_DEVICE void drain(int rows, int columns, Write write) const {
    float* const strip = shared_memory<float>() + wave * kStrip;
    // Two teams of 16 lanes write together, four rows apart. The swizzle is its own inverse.
    const auto spread = [](uint32 at) {
      return Op::kSize == 16 ? at ^ at / (4 * WaveN) % 2 * 16 : at;
    };
    __syncthreads();
    OPKIT_UNROLL
    for (int i = 0; i < WaveM / Op::kSize; ++i) {
      OPKIT_UNROLL
      for (int s = 0; s < acc.kCount; ++s) {
        if (s % acc.kStrip / Op::kAccumulators != i) continue;  // in another strip
        const Place at = acc.place(s);
        store_vector(strip + spread((at.column - i * Op::kSize) * WaveN + at.row),
                     Vector<float, 1>{acc.at[s]});
      }
      __syncwarp();
      OPKIT_NO_UNROLL
      for (uint32 at = lane * 4; at < kStrip; at += 64 * 4) {
        const int r = top + i * Op::kSize + spread(at) / WaveN, c = left + spread(at) % WaveN;
        const auto run = load_vector<4>(strip + at);
        if (r < rows && c < columns) write(r, c, run, columns - c);
      }
      __syncwarp();
    }
  }

 private:
  static constexpr int kReads = K / Lanes::kK, kPerRead = decltype(acc)::steps(Lanes::kK);
  static constexpr int kProducts = kReads * kPerRead;

  // A wave's share of a slice, in the order in which it is read and multiplied.
  struct Operands {
    RegisterTile<T, WaveN, Lanes::kK, Lanes> b[kReads];
    RegisterTile<T, WaveM, Lanes::kK, Lanes, true> a[kReads];
  };

  // The moves of both operands.
  template <class A, class B>
  struct Pipeline {
    using FillerA = typename PanelA::template Filler<A>;
    using FillerB = typename PanelB::template Filler<B>;
    static constexpr int kMoves = FillerA::kMoves + FillerB::kMoves;

    FillerA a;
    FillerB b;
    Slice<T> slice;  // the one to load
    int stage;       // where the buffer to write starts

    template <bool Writes, bool Loads>
    OPKIT_DEVICE void move(int number) {
      T* const buffer = shared_memory<T>() + stage;
      if (number < FillerA::kMoves) {
        a.template move<Writes, Loads>(number, buffer, slice.a, slice.depth);
      } else {
        b.template move<Writes, Loads>(number - FillerA::kMoves, buffer + PanelA::kSize, slice.b,
                                       slice.depth);
      }
    }

    OPKIT_DEVICE void complete() {
      if (__builtin_expect(a.incomplete(slice.depth) | b.incomplete(slice.depth), false)) {
        a.complete(slice.a, slice.depth), b.complete(slice.b, slice.depth);
      }
    }

    template <bool Writes>
    OPKIT_DEVICE void prefetch() {
      OPKIT_UNROLL
      for (int i = 0; i < kMoves; ++i) move<Writes, true>(i);
      complete();
    }
  };

  // Multiplies the slice in LDS. The first half of its products hides the reads, and the moves are
  // spread evenly over the second half.
  template <bool Loads, class Moves, class Next>
  OPKIT_DEVICE void step(Moves& pipeline, Next& next) {
    constexpr int kEarly = kProducts / 2, kLate = kProducts - kEarly;
    constexpr int kSlots = greater(kLate, Moves::kMoves);
    __syncthreads();
    const Operands operands = read(shared_memory<T>() + pipeline.stage);
    keep_order();
    OPKIT_UNROLL
    for (int product = 0; product < kEarly; ++product) multiply(operands, product);
    keep_order();
    if (Stages == 1) __syncthreads();
    if (Loads) pipeline.slice = next();
    pipeline.stage = (Stages - 1) * kStage - pipeline.stage;
    OPKIT_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      // Of `count` things, the one that is due in this slot, or -1.
      const auto due = [&](int count) {
        return slot * count % kSlots < count ? slot * count / kSlots : -1;
      };
      if (due(kLate) >= 0) multiply(operands, kEarly + due(kLate));
      if (due(Moves::kMoves) >= 0) pipeline.template move<true, Loads>(due(Moves::kMoves));
      keep_order();
    }
    if (Loads) pipeline.complete();
  }

  OPKIT_DEVICE Operands read(const T* stage) const {
    using PartA = typename PanelA::template Part<WaveM, Lanes::kK>;
    using PartB = typename PanelB::template Part<WaveN, Lanes::kK>;
    Operands operands;
    OPKIT_UNROLL
    for (uint32 r = 0; r < kReads; ++r) {
      operands.b[r] = to_registers<false, Lanes>(PartB{stage, PanelA::kSize, left, r * Lanes::kK});
      operands.a[r] = to_registers<true, Lanes>(PartA{stage, 0, top, r * Lanes::kK});
    }
    return operands;
  }

  OPKIT_DEVICE void multiply(const Operands& operands, int product) {
    const int r = product / kPerRead;
    multiply_step(acc, operands.b[r], operands.a[r], product % kPerRead);
  }
};

}  // namespace opkit
