// The tensor-core instructions of sm_80 and later, on 16-bit words. The cpu backend emulates them.
//
// In an 8 x 8 matrix held by a warp, lane l has row l / 4, columns l % 4 * 2 and the next, in one
// register. A 16 x 16 fragment is four of them: top left, bottom left, top right, bottom right.
#pragma once

#include "opkit/arch/async_copy.h"
#include "opkit/arch/scheme.h"

namespace opkit {

struct Fragment {
  uint32 at[4];
};

// Which row of 8 values each lane must address, for the warp to move a fragment of lines x k.
// Unless AlongK, shared memory holds the transpose. With Across, the middle two matrices swap.
template <bool AlongK, bool Across = false>
struct FragmentRow {
  const int line = threadIdx.x / (Across ? 16 : 8) % 2 * 8 + (AlongK ? threadIdx.x % 8 : 0);
  const int k = threadIdx.x / (Across ? 8 : 16) % 2 * 8 + (AlongK ? 0 : threadIdx.x % 8);
};

#ifdef OPKIT_CUDA

template <bool AlongK>
OPKIT_DEVICE Fragment load_fragment(uint32 address) {
  Fragment f;
#define OPKIT_LDMATRIX(how)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])              \
               : "r"(address))
  if constexpr (AlongK) {
    OPKIT_LDMATRIX("");
  } else {
    OPKIT_LDMATRIX(".trans");
  }
#undef OPKIT_LDMATRIX
  return f;
}

template <bool AlongK>
OPKIT_DEVICE Fragment load_fragment(const void* row) {
  return load_fragment<AlongK>(shared_address(row));
}

// Adds a (16 x 16) times the transpose of b0 and b1 (8 lines x 16) to 16 x 8 accumulators.
// The same registers hold half as many values of k with TF32, and twice as many of 8 bits. With
// int8 the accumulators hold the bits of int32. 8-bit floats need sm_89.
template <class T, Scheme How>
OPKIT_DEVICE void mma(float (&acc)[4], const Fragment& a, uint32 b0, uint32 b1) {
#define OPKIT_MMA(k, type)                                              \
  asm("mma.sync.aligned.m16n8" k ".row.col.f32." type "." type          \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])          \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (How == kTf32) {
    OPKIT_MMA("k8", "tf32");
  } else if constexpr (How == kE4m3) {
    OPKIT_MMA("k32", "e4m3");
  } else if constexpr (How == kE5m2) {
    OPKIT_MMA("k32", "e5m2");
  } else if constexpr (How == kInt8) {
    int32 sums[4];
    OPKIT_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = __float_as_int(acc[i]);
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
    OPKIT_UNROLL
    for (int i = 0; i < 4; ++i) acc[i] = __int_as_float(sums[i]);
  } else if constexpr (kSame<T, float16>) {
    OPKIT_MMA("k16", "f16");
  } else {
    static_assert(kSame<T, bfloat16>);
    OPKIT_MMA("k16", "bf16");
  }
#undef OPKIT_MMA
}

#else

template <bool AlongK>
__attribute__((noinline)) Fragment load_fragment(const void* row) {
  const int lane = threadIdx.x % 32;
  Vector<unsigned short, 8> values;
  opkit_cpu::with_wave(static_cast<const unsigned short*>(row), [&](auto row_of) {
    for (int i = 0; i < 8; ++i) {
      const int matrix = i / 2 * 8, line = lane / 4, k = lane % 4 * 2 + i % 2;
      values.at[i] = AlongK ? row_of(matrix + line)[k] : row_of(matrix + k)[line];
    }
  });
  return __builtin_bit_cast(Fragment, values);
}

// The value in word i of `words`, or in that word's `byte`. TF32 has one in every other word.
template <class T, Scheme How>
inline __attribute__((always_inline)) float value_in(const uint32* words, int i, int byte) {
  const uint32 bits = words[i / 2] >> (i % 2 * 16 + 8 * byte);
  if constexpr (How == kTf32) return i % 2 ? 0 : __uint_as_float(bits & 0xffffe000);
  if constexpr (How == kE4m3) return __builtin_bit_cast(float8_e4m3fn, uint8(bits));
  if constexpr (How == kE5m2) return __builtin_bit_cast(float8_e5m2, uint8(bits));
  if constexpr (How == kInt8) return int8(bits);
  return __builtin_bit_cast(T, uint16(bits));
}

template <class T, Scheme How>
__attribute__((noinline)) void mma(float (&acc)[4], const Fragment& a, uint32 b0, uint32 b1) {
  const uint32 registers[] = {a.at[0], a.at[1], a.at[2], a.at[3], b0, b1};
  float own[12 * kPerWord<How>], of_integers[4] = {};  // 32 products of int8 sum exactly
  for (int i = 0; i < 12 * kPerWord<How>; ++i) own[i] = value_in<T, How>(registers, i % 12, i / 12);
  float* const sums = How == kInt8 ? of_integers : acc;
  const int lane = threadIdx.x % 32;
  opkit_cpu::with_wave(+own, [&](auto values_of) {
    for (int first = 0; first < 12 * kPerWord<How>; first += 12) {
      for (int i = 0; i < 64; ++i) {
        const int lower = i / 32, column = lane % 4 * 2 + i / 16 % 2, k = i % 16;
        const float x = values_of(lane / 4 * 4 + k % 8 / 2)[first + k / 8 * 4 + lower * 2 + k % 2];
        sums[i / 16] += x * values_of(column * 4 + k % 8 / 2)[first + 8 + k / 8 * 2 + k % 2];
      }
    }
  });
  for (int i = 0; How == kInt8 && i < 4; ++i) {
    acc[i] = __uint_as_float(__float_as_uint(acc[i]) + int32(sums[i]));
  }
}

#endif

}  // namespace opkit
