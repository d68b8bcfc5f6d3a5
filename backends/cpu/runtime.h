// CUDA's keywords and built-in functions for the host compiler, and the entry point of a launch.
#pragma once

#include "fibers.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __constant__
#define __align__(n) __attribute__((aligned(n)))

#ifdef OPKIT_CHECKING
#include "checker.h"
#define __shared__ __attribute__((used)) thread_local  // or one that is never written reads as zero
#else
#define __shared__ thread_local
namespace opkit_cpu {
static thread_local char* shared;
}
#endif

constexpr int warpSize = OPKIT_WAVE_SIZE;

#define OPKIT_MATH_1(name)                  \
  extern "C" float name##f(float) noexcept; \
  extern "C" double name(double) noexcept;
#define OPKIT_MATH_2(name)                         \
  extern "C" float name##f(float, float) noexcept; \
  extern "C" double name(double, double) noexcept;
// clang-format off
OPKIT_MATH_1(sqrt) OPKIT_MATH_1(cbrt) OPKIT_MATH_1(exp) OPKIT_MATH_1(exp2) OPKIT_MATH_1(expm1)
OPKIT_MATH_1(log) OPKIT_MATH_1(log2) OPKIT_MATH_1(log10) OPKIT_MATH_1(log1p) OPKIT_MATH_1(fabs)
OPKIT_MATH_1(sin) OPKIT_MATH_1(cos) OPKIT_MATH_1(tan) OPKIT_MATH_1(asin) OPKIT_MATH_1(acos)
OPKIT_MATH_1(atan) OPKIT_MATH_1(sinh) OPKIT_MATH_1(cosh) OPKIT_MATH_1(tanh) OPKIT_MATH_1(erf)
OPKIT_MATH_1(erfc) OPKIT_MATH_1(floor) OPKIT_MATH_1(ceil) OPKIT_MATH_1(trunc) OPKIT_MATH_1(rint)
OPKIT_MATH_1(round) OPKIT_MATH_2(pow) OPKIT_MATH_2(fmod) OPKIT_MATH_2(fmin) OPKIT_MATH_2(fmax)
OPKIT_MATH_2(atan2) OPKIT_MATH_2(hypot) OPKIT_MATH_2(copysign)
OPKIT_MATH_1(asinh) OPKIT_MATH_1(acosh) OPKIT_MATH_1(atanh)
// clang-format on
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define __expf expf
#define __logf logf
                                    inline float rsqrtf(float x) {
  return 1 / sqrtf(x);
}
inline float __fdividef(float a, float b) { return a / b; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

template <class A, class B>
auto min(A a, B b) {
  return b < a || a != a ? b : a;
}
template <class A, class B>
auto max(A a, B b) {
  return b > a || a != a ? b : a;
}

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

template <class T>
T __ldg(const T* from) {
  return *from;
}

namespace opkit_cpu {

template <class T>
struct Same {
  using Type = T;
};

inline int lane() { return self->thread % warpSize; }

// Every lane of the wave offers a value; `read(value_of)` may look at those of all lanes.
template <class T, class Read>
void with_wave(T value, Read read) {
  static_assert(sizeof(T) <= 8);
  const int thread = self->thread;
  __builtin_memcpy(&block->exchange[thread], &value, sizeof(T));
  wait_at(block->waves[thread / warpSize]);
  const auto* const offers = block->exchange + thread / warpSize * warpSize;
  read([offers](int lane) { return *reinterpret_cast<const T*>(offers + lane); });
  wait_at(block->waves[thread / warpSize]);
}

template <class T>
T exchange(T value, int source) {
  with_wave(value, [&](auto value_of) { value = value_of(source); });
  return value;
}

// Blocks run on several host threads, so atomics are real ones.
template <class T, class Change>
OPKIT_UNCHECKED T atomically(T* at, Change change) {
  T old, next;
  __atomic_load(at, &old, __ATOMIC_RELAXED);
  do next = change(old);
  while (!__atomic_compare_exchange(at, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  return old;
}

OPKIT_UNCHECKED __attribute__((noinline)) static void defer_copy(void* to, const void* from,
                                                                 int size, int valid) {
  OPKIT_CHECK(start_copy(OPKIT_SITE, {to, from, size, valid}));
  Fiber& f = *self;
  if (f.copy_count == f.copy_room) {
    f.copy_room = 2 * f.copy_room + 64;
    f.copies = static_cast<Copy*>(__builtin_realloc(f.copies, f.copy_room * sizeof(Copy)));
  }
  f.copies[f.copy_count++] = {to, from, size, valid};
}

inline void commit_copies() { defer_copy(nullptr, nullptr, 0, 0); }

OPKIT_UNCHECKED __attribute__((noinline)) static void wait_copies(int in_flight) {
  Fiber& f = *self;
  int due = f.copy_count;
  while (due > 0 && (f.copies[due - 1].to || in_flight-- > 0)) --due;
  for (const Copy* copy = f.copies; copy < f.copies + due; ++copy) {
    OPKIT_CHECK(access(OPKIT_SITE, copy->to, copy->size, checker::kWrite));
    if (copy->valid < copy->size) __builtin_memset(copy->to, 0, copy->size);
    if (copy->valid > 0) __builtin_memcpy(copy->to, copy->from, copy->valid);
  }
  f.copy_count -= due;
  __builtin_memmove(f.copies, f.copies + due, f.copy_count * sizeof(Copy));
}

// Takes blocks until none is left. Returns the block that could not finish, or -1.
OPKIT_UNCHECKED static long run(void (*kernel)(void**), const Launch& launch) {
  block = static_cast<Block*>(__builtin_calloc(1, sizeof(Block)));
  block->kernel = kernel, block->arguments = launch.arguments;
  const dim3 grid = gridDim = launch.grid;
  blockDim = launch.block;
#ifndef OPKIT_CHECKING
  shared = launch.shared;
#endif
  block->threads = blockDim.x * blockDim.y * blockDim.z;
  long stuck = -1;
  while (stuck < 0) {
    const unsigned long i = __atomic_fetch_add(launch.next_block, 1, __ATOMIC_RELAXED);
    if (i / grid.x / grid.y >= grid.z) break;
    blockIdx = {unsigned(i % grid.x), unsigned(i / grid.x % grid.y), unsigned(i / grid.x / grid.y)};
    __builtin_memset(shared, 0xff, launch.shared_bytes);  // NaN in every float type
    OPKIT_CHECK(start_block(launch));
    if (!run_block(launch)) stuck = i;
    OPKIT_CHECK(end_block(stuck));
  }
  for (int t = 0; t < block->threads; ++t) __builtin_free(block->fibers[t].copies);
  __builtin_free(block);
  return stuck;
}

template <auto Kernel>
struct Entry;

template <class... Parameters, void (*Kernel)(Parameters...)>
struct Entry<Kernel> {
  static constexpr unsigned long kSizes[] = {sizeof(Parameters)..., 0};

  template <class... Known>
  OPKIT_UNCHECKED static void call(void** arguments, const Known&... known) {
    if constexpr (sizeof...(Known) == sizeof...(Parameters)) {
      Kernel(known...);
    } else {
      call(arguments + 1, known..., Argument{*arguments});
    }
  }

  // Becomes whatever type the kernel takes in its place.
  struct Argument {
    void* bytes;
    template <class T>
    OPKIT_UNCHECKED operator T() const {
      return *static_cast<T*>(bytes);
    }
  };
};

}  // namespace opkit_cpu

#define OPKIT_EXPORT(name)                                                                      \
  extern "C" __attribute__((visibility("default"))) long opkit_run_##name(                      \
      const opkit_cpu::Launch* launch) {                                                        \
    return opkit_cpu::run(opkit_cpu::Entry< ::name>::call<>, *launch);                          \
  }                                                                                             \
  extern "C" __attribute__((visibility("default"))) const unsigned long* opkit_sizes_##name() { \
    return opkit_cpu::Entry< ::name>::kSizes;                                                   \
  }

inline OPKIT_UNCHECKED void __syncthreads() {
  OPKIT_CHECK(arrive(OPKIT_SITE));
  opkit_cpu::wait_at(opkit_cpu::block->all);
}
inline void __syncwarp(unsigned = 0) {
  opkit_cpu::wait_at(opkit_cpu::block->waves[opkit_cpu::self->thread / warpSize]);
}
inline OPKIT_UNCHECKED void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

// Lanes exchange within segments of `width`; one whose source lies outside keeps its own value.
#define OPKIT_SHUFFLE(name, source, inside)                                         \
  template <class T>                                                                \
  T name(unsigned, T value, int by, int width = warpSize) {                         \
    const int lane = opkit_cpu::lane(), first = lane - lane % width, from = source; \
    return opkit_cpu::exchange(value, inside ? from : lane);                        \
  }
OPKIT_SHUFFLE(__shfl_sync, first + (by & (width - 1)), true)
OPKIT_SHUFFLE(__shfl_up_sync, lane - by, from >= first)
OPKIT_SHUFFLE(__shfl_down_sync, lane + by, from < first + width)
OPKIT_SHUFFLE(__shfl_xor_sync, lane ^ by, from < first + width)

#define OPKIT_ATOMIC(name, next)                                                 \
  template <class T>                                                             \
  OPKIT_UNCHECKED T name(T* at, typename opkit_cpu::Same<T>::Type x) {           \
    OPKIT_CHECK(access(OPKIT_SITE, at, sizeof(T), opkit_cpu::checker::kAtomic)); \
    return opkit_cpu::atomically(at, [x](T old) { return next; });               \
  }
OPKIT_ATOMIC(atomicAdd, old + x)
OPKIT_ATOMIC(atomicSub, old - x)
OPKIT_ATOMIC(atomicExch, x)
OPKIT_ATOMIC(atomicMin, min(old, x))
OPKIT_ATOMIC(atomicMax, max(old, x))
OPKIT_ATOMIC(atomicAnd, old& x)
OPKIT_ATOMIC(atomicOr, old | x)
OPKIT_ATOMIC(atomicXor, old ^ x)

template <class T, class U = typename opkit_cpu::Same<T>::Type>
OPKIT_UNCHECKED T atomicCAS(T* at, typename opkit_cpu::Same<T>::Type expected, U next) {
  OPKIT_CHECK(access(OPKIT_SITE, at, sizeof(T), opkit_cpu::checker::kAtomic));
  return opkit_cpu::atomically(at, [=](T old) { return old == expected ? T(next) : old; });
}
