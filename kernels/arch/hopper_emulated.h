// The names of hopper_ptx.h, for the cpu backend with emulate="sm_90a".
#pragma once

#include "opkit/arch/mma.h"

// From backends/cpu.
#if !__has_include("sm_90a/intrinsics.h")
#error Hopper instructions need get_backend("cpu", emulate="sm_90a")
#endif
#include "sm_90a/intrinsics.h"
#include "sm_90a/scheduler.h"
#include "sm_90a/tma.h"
#include "sm_90a/wgmma.h"

// Even in the checking mode, so that its reports reach the kernel's own line.
#define OPKIT_INLINE inline __attribute__((always_inline))

namespace opkit {

namespace emulated = opkit_cpu::hopper;

struct alignas(128) TensorMap {
  uint64 opaque[16];

  void prefetch() const {}
};

inline void prefetch_to_l2(const void*) {}
inline void prefetch_box(const TensorMap&, int, int, int) {}
inline void pause(uint32) {}

OPKIT_INLINE uint32 shared_address(const void* pointer) { return emulated::address_of(pointer); }

OPKIT_INLINE void load_shared(uint32 address, uint16& bits) {
  bits = *static_cast<const uint16*>(emulated::pointer_to(address, 2));
}

OPKIT_INLINE void load_shared(uint32 address, uint32& first, uint32& second) {
  const uint32* const pair = static_cast<const uint32*>(emulated::pointer_to(address, 8));
  first = pair[0], second = pair[1];
}

OPKIT_INLINE void store_shared(uint32 address, uint32 first, uint32 second) {
  uint32* const pair = static_cast<uint32*>(emulated::pointer_to(address, 8));
  pair[0] = first, pair[1] = second;
}

template <int Cluster>
OPKIT_INLINE void publish_barriers() {
  __syncthreads();
  if (Cluster > 1) emulated::sync_cluster();
}

OPKIT_INLINE void sync_warpgroup(int index) { emulated::sync_named(index + 1, 128); }

template <int Registers, bool More>
void set_registers() {}

struct Barrier {
  uint32 address;

  OPKIT_INLINE void init(int arrivals) const { emulated::init_mbarrier(address, arrivals); }
  OPKIT_INLINE void arrive() const { arrive_and_expect(0); }
  OPKIT_INLINE void arrive_at(uint32 rank) const { emulated::arrive(rank, address, 0); }
  OPKIT_INLINE void arrive_and_expect(uint32 bytes) const {
    emulated::arrive(emulated::own_rank(), address, bytes);
  }
  OPKIT_INLINE void wait(uint32 parity) const { emulated::wait_mbarrier(address, parity); }
};

template <int Blocks>
OPKIT_INLINE void load_box(uint32 to, const TensorMap& map, int x, int y, int z, Barrier arrived,
                           bool) {
  emulated::load_box(to, &map, {3, {x, y, z}}, arrived.address, Blocks);
}

OPKIT_INLINE void load_box(uint32 to, const TensorMap& map, int x, int y, int z, int w,
                           Barrier arrived) {
  emulated::load_box(to, &map, {4, {x, y, z, w}}, arrived.address, 1);
}

OPKIT_INLINE void store_box(uint32 from, const TensorMap& map, int x, int y, int z) {
  emulated::store_box(from, &map, x, y, z);
}

OPKIT_INLINE void fence_for_stores() { emulated::fence_proxy(); }

OPKIT_INLINE void commit_stores() { emulated::commit_stores(); }

template <int Reading>
OPKIT_INLINE void wait_stores() {
  emulated::wait_stores(Reading);
}

template <bool AlongK>
OPKIT_INLINE Fragment load_fragment(uint32 address) {
  return load_fragment<AlongK>(emulated::pointer_to(address, 16));
}

template <class T, bool AlongK>
OPKIT_INLINE void store_fragment(uint32 address, const float* acc) {
  static_assert(kHalf<T>);
  const int lane = opkit_cpu::lane();
  opkit_cpu::with_wave(static_cast<T*>(emulated::pointer_to(address, 16)), [&](auto row_of) {
    for (int i = 0; i < 8; ++i) {
      const int matrix = i / 2 * 8, line = lane / 4, k = lane % 4 * 2 + i % 2;
      (AlongK ? row_of(matrix + line)[k] : row_of(matrix + k)[line]) = T(acc[i]);
    }
  });
}

OPKIT_INLINE void begin_wgmma() { emulated::begin_wgmma(); }

OPKIT_INLINE void commit_wgmma() { emulated::commit_wgmma(); }

template <int Running>
OPKIT_INLINE void wait_wgmma() {
  emulated::wait_wgmma(Running);
}

inline void pin(float&) {}
inline void pin(float&, float&) {}
inline void pin(int32&) {}
inline void pin(int32&, int32&) {}

inline uint64 join_words(uint32 low, uint32 high) { return uint64(high) << 32 | low; }

template <class T, Scheme How>
OPKIT_UNCHECKED void widen_piece(emulated::Piece piece, int byte, float (&values)[8]) {
  for (int i = 0; i < 8; ++i) values[i] = value_in<T, How>(piece.words, i, byte);
}

// `a` is a descriptor's bits or a Fragment.
template <class T, Scheme How, int N, bool AlongKA, bool AlongKB, class A>
OPKIT_INLINE void issue_wgmma(Accumulator<How>* acc, const A& a, uint64 b, bool add) {
  static_assert(N > 0 && N <= emulated::kMostLines && N % 8 == 0);
  constexpr auto kValues = How == kInt8     ? emulated::kIntegers
                           : kPromoted<How> ? emulated::kFloat8s
                                            : emulated::kFloats;
  emulated::Product product = {acc, N, widen_piece<T, How>, kValues, kSame<A, Fragment>};
  product.a_along_k = AlongKA || !kTransposable<How>,
  product.b_along_k = AlongKB || !kTransposable<How>;
  product.add = add, product.b = b;
  if constexpr (kSame<A, Fragment>) {
    product.fragment = __builtin_bit_cast(emulated::Piece, a);
  } else {
    product.a = a;
  }
  emulated::wgmma(product);
}

}  // namespace opkit
