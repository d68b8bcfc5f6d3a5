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
// Unless it is `used`, one that is never written reads as zero. And g++ would give an array of
// structs a guard variable, which the checker would take for shared memory.
#if !defined(__clang__) && __GNUC__ >= 10
#define __shared__ __attribute__((used)) __constinit thread_local
#else
#define __shared__ __attribute__((used)) thread_local
#endif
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

// A mask of 32 ones means the whole wave, however wide it is.
OPKIT_UNCHECKED inline auto ballot(unsigned long long mask, bool vote) {
  const int wave = self->thread / warpSize;
  const unsigned long long own = 1ull * vote << self->thread % warpSize;
  block->ballots[wave] |= own;
  wait_at(block->waves[wave]);
  const unsigned long long votes = block->ballots[wave] & (mask == ~0u ? ~0ull : mask);
  wait_at(block->waves[wave]);
  block->ballots[wave] ^= own;
  if constexpr (warpSize == 32) {
    return unsigned(votes);
  } else {
    return votes;
  }
}

OPKIT_UNCHECKED inline int count_votes(bool vote) {
  OPKIT_CHECK(arrive(OPKIT_SITE));
  block->votes += vote;
  wait_at(block->all);
  const int count = block->votes;
  wait_at(block->all);
  block->votes -= vote;
  return count;
}

extern "C" int vdprintf(int, const char*, __builtin_va_list);

// Unbuffered, as the C library would hold the text back until the process ends.
OPKIT_UNCHECKED inline int print(const char* format, ...) {
  __builtin_va_list values;
  __builtin_va_start(values, format);
  const int count = vdprintf(1, format, values);
  __builtin_va_end(values);
  return count;
}

// Ends the launch, and never returns.
OPKIT_UNCHECKED inline void trap(const char* what, const char* file, int line) {
  OPKIT_CHECK(fail(OPKIT_SITE, self->thread, "%s", what));
  __builtin_snprintf(block->fault, sizeof(Launch::fault),
                     "block (%u, %u, %u), thread (%u, %u, %u): it %s\n  at %s:%d", blockIdx.x,
                     blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z, what, file,
                     line);
  abandon_block();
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
  self->copies.push({to, from, size, valid});
}

OPKIT_UNCHECKED inline void commit_copies() { ++self->copies.groups; }

OPKIT_UNCHECKED __attribute__((noinline)) static void wait_copies(int in_flight) {
  Queue<Copy>& copies = self->copies;
  const int due = copies.due(in_flight);
  for (int i = 0; i < due; ++i) {
    const Copy& copy = copies.items[i].work;
    OPKIT_CHECK(access(OPKIT_SITE, copy.to, copy.size, checker::kWrite));
    if (copy.valid < copy.size) __builtin_memset(copy.to, 0, copy.size);
    if (copy.valid > 0) __builtin_memcpy(copy.to, copy.from, copy.valid);
  }
  copies.drop(due);
}

// Takes blocks until none is left. Returns the block that could not finish, or -1.
OPKIT_UNCHECKED static long run(void (*kernel)(void**), Launch& launch) {
  block = static_cast<Block*>(__builtin_calloc(1, sizeof(Block)));
  block->kernel = kernel, block->arguments = launch.arguments, block->fault = launch.fault;
  const dim3 grid = gridDim = launch.grid;
  blockDim = launch.block;
#ifndef OPKIT_CHECKING
  shared = launch.shared;
#endif
  block->threads = blockDim.x * blockDim.y * blockDim.z;
  long stuck = -1;
  while (stuck < 0 && !*launch.fault) {
    const unsigned long i = __atomic_fetch_add(launch.next_block, 1, __ATOMIC_RELAXED);
    if (i / grid.x / grid.y >= grid.z) break;
    blockIdx = {unsigned(i % grid.x), unsigned(i / grid.x % grid.y), unsigned(i / grid.x / grid.y)};
    __builtin_memset(shared, 0xff, launch.shared_bytes);  // NaN in every float type
    OPKIT_CHECK(start_block(launch));
    start_threads(launch);
    if (!resume_threads()) stuck = i;
    OPKIT_CHECK(end_block(stuck));
  }
  for (int t = 0; t < block->threads; ++t) __builtin_free(block->fibers[t].copies.items);
  __builtin_free(block);
  OPKIT_CHECK(end_launch());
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

// Blocks run one by one even in a cluster, unless sm_90a/scheduler.h gives them a way to meet.
#define OPKIT_RUN opkit_cpu::run

#define OPKIT_EXPORT(name)                                                                      \
  extern "C" __attribute__((visibility("default"))) long opkit_run_##name(                      \
      opkit_cpu::Launch* launch) {                                                              \
    return OPKIT_RUN(opkit_cpu::Entry< ::name>::call<>, *launch);                               \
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
inline OPKIT_UNCHECKED void __threadfence() {
  OPKIT_CHECK(global::fence());
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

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
