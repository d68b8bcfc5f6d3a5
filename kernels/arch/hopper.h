// Hopper (sm_90a): mbarriers, TMA and wgmma, and the swizzled boxes that they share.
// Addresses in shared memory are 32-bit, from shared_address().
#pragma once

#ifdef OPKIT_CPU
#include "opkit/arch/hopper_emulated.h"
#else
#include "opkit/arch/hopper_ptx.h"
#endif

namespace opkit {

// The same value, which the compiler now knows to be the same in all lanes.
OPKIT_DEVICE uint32 uniform(uint32 value) { return __shfl_sync(~0u, value, 0); }

// Where wgmma finds an operand in shared memory, and how it is laid out.
struct Descriptor {
  uint32 low, high;

  OPKIT_DEVICE Descriptor moved(uint32 bytes) const { return {low + bytes / 16, high}; }
  OPKIT_DEVICE uint64 bits() const { return join_words(low, high); }
};

// The widest row of a swizzle that divides `count` values of 16 bits.
OPKIT_DEVICE constexpr int chunk_width(int count) { return lesser(count & -count, 64); }

// Lines x K values of 16 bits in shared memory, as TMA writes and wgmma reads them:
// chunks of at most 64 along the fastest axis, with each row's 16-byte pieces shuffled.
template <int Lines, int K, bool AlongK>
struct Box {
  static constexpr int kFast = AlongK ? K : Lines, kWidth = chunk_width(kFast);
  static constexpr int kPitch = 2 * kWidth, kChunk = kPitch * (AlongK ? Lines : K);
  static constexpr int kBytes = 2 * Lines * K;

  OPKIT_DEVICE static constexpr uint32 offset(uint32 line, uint32 k) {
    const uint32 fast = AlongK ? k : line, slow = AlongK ? line : k;
    return fast / kWidth * kChunk + slow * kPitch + fast % kWidth * 2;
  }

  OPKIT_DEVICE static uint32 swizzled(uint32 address) {
    return address ^ (address >> 7 & kPitch / 16 - 1) << 4;
  }

  // This lane's part in moving the fragment whose corner is at `address`.
  OPKIT_DEVICE static uint32 fragment_row(uint32 address) {
    const FragmentRow<AlongK> row;
    return swizzled(address + offset(row.line, row.k));
  }

  // wgmma's view of the values from `address` on.
  OPKIT_DEVICE static Descriptor descriptor(uint32 address) {
    constexpr uint32 kSwizzle = kPitch == 128 ? 1 : kPitch == 64 ? 2 : 3;
    constexpr uint32 kNextChunk = AlongK ? 1 : kChunk / 16, kNextEightRows = 8 * kPitch / 16;
    return {(address & 0x3ffff) / 16 | kNextChunk << 16, kNextEightRows | kSwizzle << 30};
  }

  template <int Blocks = 1>
  OPKIT_DEVICE static void load(uint32 to, const TensorMap& map, int line, int k, int layer,
                                Barrier arrived, bool once = false) {
    OPKIT_UNROLL
    for (int i = 0; i < kFast; i += kWidth, to += kChunk) {
      load_box<Blocks>(to, map, (AlongK ? k : line) + i, AlongK ? line : k, layer, arrived, once);
    }
  }

  OPKIT_DEVICE static void prefetch(const TensorMap& map, int line, int k, int layer) {
    OPKIT_UNROLL
    for (int i = 0; i < kFast; i += kWidth) {
      prefetch_box(map, (AlongK ? k : line) + i, AlongK ? line : k, layer);
    }
  }
};

template <int Running = 0, class Acc, int Count>
OPKIT_DEVICE void finish_wgmma(Acc (&acc)[Count]) {
  wait_wgmma<Running>();
  OPKIT_UNROLL
  for (Acc& value : acc) pin(value);  // no read may move above the wait
}

// run<AlongKA, AlongKB>(accumulators, a, b, add = true) adds A (64 x 16) times the transpose of B
// (N x 16) to a warpgroup's accumulators, N / 2 in each thread. `b` is a Descriptor, and `a` one
// too or each warp's own 16 lines as a Fragment. N is a multiple of 8, up to 256.
template <class T, int N, Scheme How = kWhole>
struct Wgmma {
  static_assert(How != kInt8 || N <= 32 || N % 16 == 0, "past 32, int8's widths step by 16");
  using Acc = Accumulator<How>;

  template <bool AlongKA, bool AlongKB>
  OPKIT_DEVICE static void run(Acc* acc, Descriptor a, Descriptor b, bool add = true) {
    const uint64 of_b = b.bits(), of_a = a.bits();
    issue_wgmma<T, How, N, AlongKA, AlongKB>(acc, of_a, of_b, add);
  }
  template <bool AlongKA, bool AlongKB>
  OPKIT_DEVICE static void run(Acc* acc, const Fragment& a, Descriptor b, bool add = true) {
    issue_wgmma<T, How, N, AlongKA, AlongKB>(acc, a, b.bits(), add);
  }
};

}  // namespace opkit
