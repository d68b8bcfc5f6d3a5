// Hopper's instructions (sm_90a): barriers in shared memory, the tensor copy engine, and wgmma.
// Addresses in shared memory are 32-bit, from shared_address().
#pragma once

#include "opkit/mma.h"

namespace opkit {

// What opkit.TensorMap becomes. Take it as `const __grid_constant__ TensorMap`.
struct alignas(128) TensorMap {
  uint64 opaque[16];

  OPKIT_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// The same value, which the compiler now knows to be the same in all lanes.
OPKIT_DEVICE uint32 uniform(uint32 value) { return __shfl_sync(~0u, value, 0); }

// Makes new Barriers known to the block's threads, or to all of a cluster's.
template <int Cluster>
OPKIT_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (Cluster > 1)
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

OPKIT_DEVICE void sync_warpgroup(int index) {
  asm volatile("bar.sync %0, 128;" ::"r"(index + 1) : "memory");
}

template <int Registers, bool More>
OPKIT_DEVICE void set_registers() {
  if constexpr (More) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
  }
}

struct Barrier {
  uint32 address;

  OPKIT_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  OPKIT_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // At this barrier's twin in block `rank` of the cluster.
  OPKIT_DEVICE void arrive_at(uint32 rank) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }
  OPKIT_DEVICE void arrive_and_expect(uint32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  OPKIT_DEVICE void wait(uint32 parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Copies a box into the first Blocks blocks of the cluster, and reports its bytes to `arrived`.
// What is read only Once is the first to leave L2, which spares what is there already.
template <int Blocks, bool Once>
OPKIT_DEVICE void load_box(uint32 to, const TensorMap& map, int x, int y, int z, Barrier arrived) {
#define OPKIT_LOAD(how, extra, ...)                                                              \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" how \
               " [%0], [%1, {%2, %3, %4}], [%5]" extra ";" ::"r"(to),                            \
               "l"(&map), "r"(x), "r"(y), "r"(z), "r"(arrived.address), __VA_ARGS__              \
               : "memory")
  if constexpr (Blocks > 1) {
    OPKIT_LOAD(".multicast::cluster", ", %6", "h"(short((1 << Blocks) - 1)));
  } else if constexpr (Once) {
    uint64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    OPKIT_LOAD(".L2::cache_hint", ", %6", "l"(policy));
  } else {
    OPKIT_LOAD("", "", "n"(0));
  }
#undef OPKIT_LOAD
}

OPKIT_DEVICE void store_box(uint32 from, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(from)
      : "memory");
}

// Each thread that wrote what store_box() will read calls this, before their barrier.
OPKIT_DEVICE void fence_for_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

OPKIT_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;"); }

// Until all but this thread's newest Reading groups have been read out of shared memory.
template <int Reading>
OPKIT_DEVICE void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Reading) : "memory");
}

// Rounds a warp's 16 x 16 sums to T and writes them; the reverse of load_fragment().
template <class T, bool AlongK>
OPKIT_DEVICE void store_fragment(uint32 address, const float* sums) {
  uint32 r[4];
  OPKIT_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float low = sums[2 * i], high = sums[2 * i + 1];
    if constexpr (kSame<T, float16>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r[i]) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r[i]) : "f"(high), "f"(low));
    }
  }
#define OPKIT_STMATRIX(how)                                          \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how                   \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])            \
               : "memory")
  if constexpr (AlongK) {
    OPKIT_STMATRIX("");
  } else {
    OPKIT_STMATRIX(".trans");
  }
#undef OPKIT_STMATRIX
}

// Where wgmma finds a factor in shared memory, and how it is laid out.
struct Descriptor {
  uint32 low, high;

  OPKIT_DEVICE Descriptor moved(uint32 bytes) const { return {low + bytes / 16, high}; }
  OPKIT_DEVICE uint64 bits() const {
    uint64 both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
    return both;
  }
};

// Lines x K values of 16 bits in shared memory, as the copy engine writes and wgmma reads them:
// chunks of at most 64 along the fastest axis, with each row's 16-byte pieces shuffled.
template <int Lines, int K, bool AlongK>
struct Box {
  static constexpr int kFast = AlongK ? K : Lines, kWidth = lesser(kFast, 64);
  static constexpr int kPitch = 2 * kWidth, kChunk = kPitch * (AlongK ? Lines : K);
  static constexpr int kBytes = 2 * Lines * K;

  OPKIT_DEVICE static constexpr uint32 offset(uint32 line, uint32 k) {
    const uint32 fast = AlongK ? k : line, slow = AlongK ? line : k;
    return fast / kWidth * kChunk + slow * kPitch + fast % kWidth * 2;
  }

  // This lane's part in moving the fragment whose corner is at `address`.
  OPKIT_DEVICE static uint32 fragment_row(uint32 address) {
    const FragmentRow<AlongK> row;
    address += offset(row.line, row.k);
    return address ^ (address >> 7 & kPitch / 16 - 1) << 4;
  }

  // wgmma's view of the values from `address` on.
  OPKIT_DEVICE static Descriptor descriptor(uint32 address) {
    constexpr uint32 kSwizzle = kPitch == 128 ? 1 : kPitch == 64 ? 2 : 3;
    constexpr uint32 kNextChunk = AlongK ? 1 : kChunk / 16, kNextEightRows = 8 * kPitch / 16;
    return {(address & 0x3ffff) / 16 | kNextChunk << 16, kNextEightRows | kSwizzle << 30};
  }

  template <int Blocks = 1, bool Once = false>
  OPKIT_DEVICE static void load(uint32 to, const TensorMap& map, int line, int k, int layer,
                                Barrier arrived) {
    OPKIT_UNROLL
    for (int i = 0; i < kFast; i += kWidth, to += kChunk) {
      load_box<Blocks, Once>(to, map, (AlongK ? k : line) + i, AlongK ? line : k, layer, arrived);
    }
  }
};

// Each unbranched run of wgmma stands between begin_wgmma() and commit_wgmma().
OPKIT_DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

OPKIT_DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Count>
OPKIT_DEVICE void finish_wgmma(float (&sums)[Count]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  OPKIT_UNROLL
  for (float& sum : sums) asm volatile("" : "+f"(sum));  // no read may move above the wait
}

// clang-format off
#define OPKIT_SUMS_16(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                         "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define OPKIT_SUMS_32(i) OPKIT_SUMS_16(i), OPKIT_SUMS_16(i + 8)
#define OPKIT_SUMS_64(i) OPKIT_SUMS_32(i), OPKIT_SUMS_32(i + 16)
#define OPKIT_SUMS_128(i) OPKIT_SUMS_64(i), OPKIT_SUMS_64(i + 32)
#define OPKIT_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define OPKIT_LIST_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define OPKIT_LIST_32 OPKIT_LIST_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define OPKIT_LIST_64 OPKIT_LIST_16 ",%8,%9" OPKIT_TEN(1) OPKIT_TEN(2) ",%30,%31"
#define OPKIT_LIST_128 OPKIT_LIST_16 ",%8,%9" OPKIT_TEN(1) OPKIT_TEN(2) OPKIT_TEN(3) OPKIT_TEN(4) \
                       OPKIT_TEN(5) ",%60,%61,%62,%63"
#define OPKIT_TYPED(n, type, rest, ...)                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                  \
               " {" OPKIT_LIST_##n "}, " rest ";" : OPKIT_SUMS_##n(0) : __VA_ARGS__)
#define OPKIT_EITHER(...)                                       \
  if constexpr (kSame<T, float16>) OPKIT_FORM("f16", __VA_ARGS__); \
  else OPKIT_FORM("bf16", __VA_ARGS__)
#define OPKIT_FORM(type, n, ...) OPKIT_TYPED(n, type, __VA_ARGS__)
// i0 to i5 are the numbers of the operands that follow the n / 2 sums.
#define OPKIT_WGMMA(n, i0, i1, i2, i3, i4, i5)                                                   \
  if constexpr (N == n && kSame<A, Fragment>) {                                                  \
    OPKIT_EITHER(n, "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4 ", 1, 1, 1, %" #i5,           \
                 "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b.bits()), "n"(+!AlongKB)); \
  } else if constexpr (N == n) {                                                                 \
    OPKIT_EITHER(n, "%" #i0 ", %" #i1 ", 1, 1, 1, %" #i2 ", %" #i3,                              \
                 "l"(a.bits()), "l"(b.bits()), "n"(+!AlongKA), "n"(+!AlongKB));                                \
  }
// clang-format on

// Adds A (64 x 16) times the transpose of B (N x 16) to a warpgroup's sums, N / 2 in each thread.
// `a` is a Descriptor, or each warp's own 16 lines as a Fragment.
template <class T, int N, bool AlongKA, bool AlongKB, class A>
OPKIT_DEVICE void wgmma(float* d, const A& a, Descriptor b) {
  OPKIT_WGMMA(16, 8, 9, 10, 11, 12, 13)
  OPKIT_WGMMA(32, 16, 17, 18, 19, 20, 21)
  OPKIT_WGMMA(64, 32, 33, 34, 35, 36, 37)
  OPKIT_WGMMA(128, 64, 65, 66, 67, 68, 69)
}

}  // namespace opkit
