// Hopper's instructions as the GPU runs them. hopper_emulated.h has the same names.
#pragma once

#include "opkit/arch/async_copy.h"
#include "opkit/arch/fragments.h"
#include "opkit/arch/wgmma_ptx.h"

namespace opkit {

// What opkit.TensorMap becomes. Take it as `const __grid_constant__ TensorMap`.
struct alignas(128) TensorMap {
  uint64 opaque[16];

  OPKIT_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

OPKIT_DEVICE void prefetch_to_l2(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

// __nanosleep() is too coarse for a few hundred cycles.
OPKIT_DEVICE void pause(uint32 cycles) {
  for (const uint32 start = clock(); uint32(clock()) - start < cycles;) continue;
}

OPKIT_DEVICE void load_shared(uint32 address, uint16& bits) {
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(bits) : "r"(address));
}

OPKIT_DEVICE void load_shared(uint32 address, uint32& first, uint32& second) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(first), "=r"(second) : "r"(address));
}

OPKIT_DEVICE void store_shared(uint32 address, uint32 first, uint32 second) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second));
}

// Makes new Barriers known to all threads of the thread block, or of the cluster.
template <int Cluster>
OPKIT_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if (Cluster > 1)
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// A named barrier for 128 threads. Each warpgroup takes an `index` of its own, below 15.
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

// An mbarrier: eight bytes of shared memory.
struct Barrier {
  uint32 address;

  OPKIT_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  OPKIT_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // At this barrier's twin in thread block `rank` of the cluster.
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

// Copies a box into the cluster's first Blocks thread blocks, and reports its bytes to `arrived`.
// What is read only `once` is the first to leave L2.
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
    OPKIT_LOAD(".L2::cache_hint", ", %6", "l"(evict_first()));
  } else {
    OPKIT_LOAD("", "", "n"(0));
  }
#undef OPKIT_LOAD
}

// The same for a map of four axes.
OPKIT_DEVICE void load_box(uint32 to, const TensorMap& map, int x, int y, int z, int w,
                           Barrier arrived) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(arrived.address)
      : "memory");
}

// Starts to bring a box into L2. It may reach outside the tensor.
OPKIT_DEVICE void prefetch_box(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z));
}

OPKIT_DEVICE void store_box(uint32 from, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(from)
      : "memory");
}

// Each thread that wrote what store_box() or wgmma will read calls this, before their barrier.
OPKIT_DEVICE void fence_for_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

OPKIT_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;"); }

// Until all but this thread's newest Reading groups have been read out of shared memory.
template <int Reading>
OPKIT_DEVICE void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Reading) : "memory");
}

// Rounds a warp's 16 x 16 accumulators to T and writes them; the reverse of load_fragment().
template <class T, bool AlongK>
OPKIT_DEVICE void store_fragment(uint32 address, const float* acc) {
  uint32 r[4];
  OPKIT_UNROLL
  for (int i = 0; i < 4; ++i) r[i] = round_pair<T>(acc[2 * i], acc[2 * i + 1]);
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

// Each unbranched run of wgmma stands between begin_wgmma() and commit_wgmma().
OPKIT_DEVICE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

OPKIT_DEVICE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all but the newest Running groups are done.
template <int Running>
OPKIT_DEVICE void wait_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory");
}

// Keeps the compiler from moving the making or the use of these values across this point.
OPKIT_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)); }
OPKIT_DEVICE void pin(float& a, float& b) { asm volatile("" : "+f"(a), "+f"(b)); }
OPKIT_DEVICE void pin(int32& value) { asm volatile("" : "+r"(value)); }
OPKIT_DEVICE void pin(int32& a, int32& b) { asm volatile("" : "+r"(a), "+r"(b)); }

OPKIT_DEVICE uint64 join_words(uint32 low, uint32 high) {
  uint64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
  return both;
}

}  // namespace opkit
