// Asynchronous copies from global to shared memory (cp.async), which overlap the arithmetic.
//
// A thread starts copies, commits them as a group with commit_copies(), and may read them after
// wait_copies<N>(), which leaves at most its N newest groups in flight. Other threads need a
// barrier as well. The cpu backend moves the bytes only at the wait, so a missing wait shows there.
#pragma once

#include "opkit/portable.h"

namespace opkit {

#ifdef OPKIT_CUDA

OPKIT_DEVICE uint32 shared_address(const void* pointer) {
  return uint32(__cvta_generic_to_shared(pointer));
}

#endif

#if defined(OPKIT_CUDA) && __CUDA_ARCH__ >= 800

// A cache policy: what it loads is the first to leave L2, which spares what is there already.
OPKIT_DEVICE uint64 evict_first() {
  uint64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Reads the first `valid` of Bytes (4, 8 or 16) bytes, and fills the rest with zeros.
template <int Bytes>
OPKIT_DEVICE void copy_async(void* to, const void* from, int valid = Bytes) {
  // Only 16-byte copies may bypass L1.
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid));
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(Bytes), "r"(valid));
  }
}

OPKIT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int InFlight>
OPKIT_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(InFlight) : "memory");
}

#elif !defined(OPKIT_CPU)

// A plain load and store, on AMD and before sm_80.
template <int Bytes>
OPKIT_DEVICE void copy_async(void* to, const void* from, int valid = Bytes) {
#ifdef OPKIT_HIP
  using Words = uint32 __attribute__((ext_vector_type(Bytes / 4)));
#else
  struct Words : Vector<uint32, Bytes / 4> {
    OPKIT_DEVICE uint32& operator[](int i) { return this->at[i]; }
  };
#endif
  Words words = {};
  if (valid == Bytes) {
    words = *static_cast<const Words*>(from);
  } else {
    OPKIT_UNROLL
    for (int i = 0; i < Bytes / 4 - 1; ++i) {
      if (4 * i + 4 <= valid) words[i] = static_cast<const uint32*>(from)[i];
    }
  }
  *static_cast<Words*>(to) = words;
  OPKIT_NO_UNROLL
  for (int i = valid & ~3; i < valid; ++i) {
    static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  }
}

OPKIT_DEVICE void commit_copies() {}

template <int InFlight>
OPKIT_DEVICE void wait_copies() {
#ifdef OPKIT_CUDA
  asm volatile("" ::: "memory");  // the copies wrote words, whatever type is now read
#endif
}

#else

template <int Bytes>
OPKIT_DEVICE void copy_async(void* to, const void* from, int valid = Bytes) {
  opkit_cpu::defer_copy(to, from, Bytes, valid);
}

OPKIT_DEVICE void commit_copies() { opkit_cpu::commit_copies(); }

template <int InFlight>
OPKIT_DEVICE void wait_copies() {
  opkit_cpu::wait_copies(InFlight);
}

#endif

// Starts to bring `bytes` into L2, where the target can. Both they and `from` are multiples of 16.
OPKIT_DEVICE void prefetch_range(const void* from, uint32 bytes) {
#if defined(OPKIT_CUDA) && __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// Sixteen aligned bytes that will not be read again.
OPKIT_DEVICE Vector<uint32, 4> load_once(const uint32* from) {
#if defined(OPKIT_CUDA) && __CUDA_ARCH__ >= 800
  Vector<uint32, 4> v;
  asm volatile("ld.global.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
               : "l"(from), "l"(evict_first()));
  return v;
#else
  return load_vector<4>(from);
#endif
}

// The first `count` of four aligned floats that are read only once, then zeros.
OPKIT_DEVICE Vector<float, 4> stream_in(const float* from, int count) {
  Vector<float, 4> v;
  if (count < 4) {
    OPKIT_UNROLL
    for (int i = 0; i < 4; ++i) v.at[i] = i < count ? from[i] : 0;
    return v;
  }
#ifdef OPKIT_CUDA
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
               : "l"(from));
  return v;
#else
  return load_vector<4>(from);
#endif
}

}  // namespace opkit
