// One output tile of a matmul on AMD's matrix cores. It is used as SimtTile is.
//
// A block owns M x N outputs and a wave WaveM x WaveN of them, as repeats of a wave tile of UnitM
// rows. An instruction with several blocks lays them side by side, 64 columns in all, and
// broadcasts one block of A to them; it is issued once for each block of A that the wave tile has.
// Slices of depth K alternate between two buffers in LDS, and the next is read while one is
// multiplied.
#pragma once

#include "opkit/mfma_panel.h"

namespace opkit {

template <class Op, int M, int N, int K, int WaveM, int WaveN, int UnitM, bool AlongKA,
          bool AlongKB>
struct MfmaTile {
  using T = typename Op::Element;
  static constexpr int kM = M, kN = N, kK = K;
  static constexpr int kWaves = (M / WaveM) * (N / WaveN), kThreads = kWaves * 64;
  static constexpr int kUnitN = Op::kSize * Op::kBlocks, kIssues = UnitM / Op::kSize;
  static constexpr int kRepeatsM = WaveM / UnitM, kRepeatsN = WaveN / kUnitN;
  static constexpr int kPack = lesser<int>(16 / sizeof(T), K / Op::kTeamsAlongK);
  static_assert(kIssues <= lesser(2, Op::kBlocks) && kPack % Op::kPerLane == 0);

  using PanelA = MfmaPanel<T, M, K, kPack, kThreads, AlongKA>;
  using PanelB = MfmaPanel<T, N, K, kPack, kThreads, AlongKB>;
  static constexpr int kStage = PanelA::kSize + PanelB::kSize;
  static constexpr int kStrip = Op::kSize * WaveN;  // the sums that a wave drains at a time
  static constexpr int kSharedBytes = greater<int>(2 * kStage * sizeof(T), 4 * kWaves * kStrip);

  typename Op::Sums sum[kRepeatsM * kIssues][kRepeatsN] = {};
  const uint32 lane = threadIdx.x % 64, wave = threadIdx.x / 64;
  const uint32 top = wave / (N / WaveN) * WaveM, left = wave % (N / WaveN) * WaveN;

  template <class A, class B, class Next>
  OPKIT_DEVICE void accumulate(const A& a, const B& b, int rows, int columns, int steps,
                               Next next) {
    T* const buffers = shared_memory<T>();
    PanelA panel_a;
    PanelB panel_b;
    const auto fetch = [&] {
      const Slice<T> slice = next();
      // One test for both: with two, the compiler waits for A's loads before it starts B's.
      if (rows >= M && columns >= N && slice.depth >= K) {
        panel_a.template fetch<false>(a, slice.a, M, K);
        panel_b.template fetch<false>(b, slice.b, N, K);
      } else {
        panel_a.template fetch<true>(a, slice.a, rows, slice.depth);
        panel_b.template fetch<true>(b, slice.b, columns, slice.depth);
      }
    };
    const auto put = [&](int stage) {
      panel_a.put(buffers + stage), panel_b.put(buffers + stage + PanelA::kSize);
    };
    if (steps == 0) return;
    fetch(), put(0);
    OPKIT_NO_UNROLL
    for (int stage = 0; steps > 0; --steps, stage = kStage - stage) {
      __syncthreads();
      if (steps > 1) fetch();
      multiply(buffers + stage);
      if (steps > 1) put(kStage - stage);
    }
  }

  // A lane holds parts of columns, so each wave turns them in LDS into runs along rows.
  template <class Write>
  OPKIT_DEVICE void drain(int rows, int columns, Write write) const {
    float* const strip = shared_memory<float>() + wave * kStrip;
    // Two teams of 16 lanes write together, four rows apart. This is its own inverse.
    const auto spread = [](uint32 at) {
      return Op::kSize == 16 ? at ^ at / (4 * WaveN) % 2 * 16 : at;
    };
    __syncthreads();
    OPKIT_UNROLL
    for (int i = 0; i < kRepeatsM * kIssues; ++i) {
      OPKIT_UNROLL
      for (int j = 0; j < kRepeatsN; ++j) {
        OPKIT_UNROLL
        for (int s = 0; s < Op::kSums; ++s) {
          const uint32 column = j * kUnitN + Op::block(lane, s) * Op::kSize + lane % Op::kSize;
          store_vector(strip + spread(Op::row(lane, s) * WaveN + column),
                       Vector<float, 1>{sum[i][j][s]});
        }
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
  // Teams take whole packs, so an instruction's values of k are not neighbours. A and B agree on
  // them.
  OPKIT_DEVICE void multiply(const T* stage) {
    using Operand = typename Op::Operand;
    constexpr int kOperands = kPack / Op::kPerLane, kCbsz = __builtin_ctz(Op::kBlocks);
    const auto read = [](const T* at) {
      return load_vector<kOperands>(reinterpret_cast<const Operand*>(at));
    };
    OPKIT_UNROLL
    for (int first = 0; first < K / kPack; first += Op::kTeamsAlongK) {
      const uint32 pack = first + lane / Op::kSize % Op::kTeamsAlongK;
      Vector<Operand, kOperands> from_a[kRepeatsM], from_b[kRepeatsN];
      OPKIT_UNROLL
      for (int i = 0; i < kRepeatsM; ++i) {
        from_a[i] = read(stage + PanelA::offset(top + i * UnitM + lane % UnitM, pack));
      }
      OPKIT_UNROLL
      for (int j = 0; j < kRepeatsN; ++j) {
        from_b[j] =
            read(stage + PanelA::kSize + PanelB::offset(left + j * kUnitN + lane % kUnitN, pack));
      }
      OPKIT_UNROLL
      for (int step = 0; step < kOperands * kRepeatsM * kRepeatsN; ++step) {
        const int k = step / (kRepeatsM * kRepeatsN), i = step / kRepeatsN % kRepeatsM,
                  j = step % kRepeatsN;
        const Operand x = from_a[i].at[k], y = from_b[j].at[k];
        Op::template add<kCbsz, 0>(sum[i * kIssues][j], x, y);
        if constexpr (kIssues == 2) Op::template add<kCbsz, 1>(sum[i * 2 + 1][j], x, y);
      }
    }
  }
};

}  // namespace opkit
