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
// What is read only `once` is the first to leave L2, which spares what is there already.
template <int Blocks>
OPKIT_DEVICE void load_box(uint32 to, const TensorMap& map, int x, int y, int z, Barrier arrived,
                           bool once) {
#define OPKIT_LOAD(how, extra, ...)                                                              \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" how \
               " [%0], [%1, {%2, %3, %4}], [%5]" extra ";" ::"r"(to),                            \
               "l"(&map), "r"(x), "r"(y), "r"(z), "r"(arrived.address), __VA_ARGS__              \
               : "memory")
  if constexpr (Blocks > 1) {
    OPKIT_LOAD(".multicast::cluster", ", %6", "h"(short((1 << Blocks) - 1)));
  } else if (once) {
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
};

// Each unbranched run of wgmma stands between begin_wgmma() and commit_wgmma().
OPKIT_DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

OPKIT_DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all but the newest Running groups are done.
template <int Running>
OPKIT_DEVICE void wait_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
}

template <int Running = 0, int Count>
OPKIT_DEVICE void finish_wgmma(float (&sums)[Count]) {
  wait_wgmma<Running>();
  OPKIT_UNROLL
  for (float& sum : sums) asm volatile("" : "+f"(sum));  // no read may move above the wait
}

// run<AlongKA, AlongKB>(sums, a, b, add = true) adds A (64 x 16) times the transpose of B (N x 16)
// to a warpgroup's sums, N / 2 in each thread. `b` is a Descriptor, and `a` one too or each warp's
// own 16 lines as a Fragment. The instruction lists every sum, so ops/hopper.py writes it out.
template <class T, int N>
struct Wgmma;

}  // namespace opkit
