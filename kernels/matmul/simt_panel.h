// A slice of one operand in shared memory, for matmuls on the FMA units: how it gets there, and how
// a thread reads its fragments.
//
// Fragments are cheapest when neighbouring lines are neighbours in shared memory, so an operand
// that runs along k in global memory is usually transposed on its way in.
#pragma once

#include "opkit/arch/async_copy.h"
#include "opkit/matmul/matrix.h"

namespace opkit {

enum Route {
  kByLines,       // asynchronous copies; of single values where they transpose or convert
  kViaRegisters,  // 16-byte loads along k, transposed by the stores; one slice in flight
  kUnturned,      // asynchronous 16-byte copies, not transposed; costs register bank conflicts
};

// Lines x K values, of which each of Lanes lanes reads PerLane lines.
template <class Acc, int Lines, int K, int Lanes, int PerLane, Route Way>
struct Panel {
  static constexpr int kRun = lesser(PerLane, 4);          // neighbouring lines that one lane owns
  static constexpr int kDepth = Way == kUnturned ? 4 : 1;  // values of k in a fragment

  // Each padding spreads that route's writes, and the lanes' reads, over all banks.
  OPKIT_DEVICE static constexpr int offset(int line, int k) {
    if (Way == kUnturned) return line * K + line / kRun * 4 + k;
    return Way == kViaRegisters ? k * Lines + k / 4 * (128 / K) + line : k * (Lines + 4) + line;
  }
  static constexpr int kSize = Way == kUnturned ? offset(Lines, 0) : offset(0, K);

  // A lane's i-th line, counted from its first.
  OPKIT_DEVICE static constexpr int line(int i) { return i / kRun * kRun * Lanes + i % kRun; }

  struct Fragment {
    Acc at[kDepth][PerLane];

    OPKIT_DEVICE void read(const Acc* lane, int k) {
      constexpr int kWidth = Way == kUnturned ? kDepth : kRun;
      OPKIT_UNROLL
      for (int i = 0; i < PerLane; i += Way == kUnturned ? 1 : kRun) {
        const auto values = load_vector<kWidth>(lane + offset(line(i), k));
        OPKIT_UNROLL
        for (int j = 0; j < kWidth; ++j)
          (Way == kUnturned ? at[j][i] : at[0][i + j]) = values.at[j];
      }
    }
  };

  // One thread's share of filling the panel from a MatrixOperand: start(), some arithmetic,
  // finish().
  template <int Threads, class Source>
  struct Filler {
    static_assert(Way == kByLines || (Source::kAlongK && Source::kAccess == kVectors));
    using T = typename Source::Element;
    static constexpr bool kScatters = Way == kByLines && Source::kAlongK;
    static constexpr int kWidth =
        Source::kAccess == kVectors && !kScatters && kSame<T, float> ? 4 : 1;
    static constexpr int kFast = Source::kAlongK ? K : Lines, kSlow = Source::kAlongK ? Lines : K;
    // Eight lanes read a whole sector, and scatter it with no bank conflict.
    static constexpr int kRuns = kFast / kWidth;
    static constexpr int kAcross = lesser(kRuns & -kRuns, Source::kAlongK ? 8 : Threads);
    static constexpr int kDown = Threads / kAcross;
    static_assert(kDown >= kSlow || kSlow % kDown == 0);

    const int fast = threadIdx.x % kAcross * kWidth, slow = threadIdx.x / kAcross;
    Vector<Acc, 4> held[Way == kViaRegisters ? (kSlow + kDown - 1) / kDown : 1];

    OPKIT_DEVICE static constexpr int place(int fast, int slow) {
      return Source::kAlongK ? offset(slow, fast) : offset(fast, slow);
    }
    OPKIT_DEVICE bool idle() const { return kDown > kSlow && slow >= kSlow; }

    // `from` is the slice's corner. With Edge, values past `lines` and `depth` are zero.
    template <bool Edge>
    OPKIT_DEVICE void start(Acc* panel, const Source& source, const T* from, int lines, int depth) {
      if (idle()) return;
      const int fast_left = (Source::kAlongK ? depth : lines) - fast;
      const int slow_left = (Source::kAlongK ? lines : depth) - slow;
      Acc* to = panel + place(fast, slow);
      const T* const corner = from;
      if constexpr (!Source::kGathers) {
        from += slow * source.slow_stride() + fast * source.fast_stride();
      }
      OPKIT_UNROLL
      for (int s = 0; s < kSlow; s += kDown) {
        if constexpr (Source::kGathers) {
          from = !Edge || s < slow_left ? corner + source.offset(slow + s, fast) : corner;
        }
        OPKIT_UNROLL
        for (int f = 0; f < kFast; f += kAcross * kWidth) {
          const int left = !Edge ? kWidth : s < slow_left ? fast_left - f : 0;
          if constexpr (Way == kViaRegisters) {
            held[s / kDown] = stream_in(from, left);
          } else if constexpr (!kSame<T, Acc>) {
            to[place(f, s)] = left > 0 ? Acc(from[f * source.fast_stride()]) : 0;
          } else {
            const int count = left >= kWidth ? kWidth : kWidth > 1 && left > 0 ? left : 0;
            copy_async<sizeof(T) * kWidth>(to + place(f, s), from + f * source.fast_stride(),
                                           sizeof(T) * count);
          }
        }
        if constexpr (!Source::kGathers) from += kDown * int64(source.slow_stride());
      }
    }

    OPKIT_DEVICE void finish(Acc* panel) const {
      if constexpr (Way == kViaRegisters) {
        if (idle()) return;
        Acc* to = panel + place(fast, slow);
        OPKIT_UNROLL
        for (int s = 0; s < kSlow; s += kDown) {
          OPKIT_UNROLL
          for (int k = 0; k < 4; ++k) to[place(k, s)] = held[s / kDown].at[k];
        }
      }
    }
  };
};

}  // namespace opkit
