// A C++ type for each dtype. The 16-bit floats only hold values: arithmetic converts them to float.
#pragma once

#include "opkit/portable.h"

namespace opkit {

struct float16 {
  unsigned short bits;

  float16() = default;
#ifdef OPKIT_CUDA
  OPKIT_DEVICE float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  OPKIT_DEVICE operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
#elif defined(OPKIT_HIP)
  OPKIT_DEVICE float16(float x) : bits(__builtin_bit_cast(unsigned short, _Float16(x))) {}
  OPKIT_DEVICE operator float() const { return __builtin_bit_cast(_Float16, bits); }
#else
  // Not every host compiler has _Float16.
  OPKIT_DEVICE float16(float x) {
    const uint32 size = __float_as_uint(fabsf(x));
    if (size >= 0x47800000) {  // 65536
      bits = x != x ? 0x7e00 : 0x7c00;
    } else if (size < 0x38800000) {  // subnormal: a multiple of 2^-24
      bits = uint32(rintf(fabsf(x) * 0x1p24f));
    } else {
      bits = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    }
    bits |= __float_as_uint(x) >> 16 & 0x8000;
  }
  OPKIT_DEVICE operator float() const {
    const uint32 size = bits & 0x7fff, bias = size >= 0x7c00 ? 0x70000000 : 0x38000000;
    const float x = size < 0x400 ? size * 0x1p-24f : __uint_as_float((size << 13) + bias);
    return bits & 0x8000 ? -x : x;
  }
#endif
};

struct bfloat16 {
  unsigned short bits;

  bfloat16() = default;
#ifdef OPKIT_CUDA
  OPKIT_DEVICE bfloat16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
#else
  OPKIT_DEVICE bfloat16(float x) {
    const uint32 word = __float_as_uint(x);
    bits = x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
#endif
  OPKIT_DEVICE operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

using int8 = signed char;
using int16 = short;
using uint8 = unsigned char;
using uint16 = unsigned short;
using float32 = float;
using float64 = double;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
constexpr bool kHalf = kSame<T, float16> || kSame<T, bfloat16>;
template <class T>
constexpr bool kFloating = kHalf<T> || kSame<T, float> || kSame<T, double>;

// A cast between any two dtypes, as NumPy's astype does it.
template <class To, class From>
OPKIT_DEVICE To convert(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kHalf<From>) {
    return convert<To>(float(x));
  } else if constexpr (kSame<To, float16> && kSame<From, double>) {
    // Rounding to an odd float first keeps the second rounding from going astray.
    const float near = float(x);
    const uint32 towards_zero = __float_as_uint(near) - (fabs(double(near)) > fabs(x));
    return To(__uint_as_float(towards_zero | (near != x)));
  } else if constexpr (kHalf<To>) {
    return To(float(x));
  } else if constexpr (kFloating<From> && sizeof(To) < 4 && !kSame<To, bool>) {
    return To(int32(x));
  } else {
    return To(x);
  }
}

}  // namespace opkit
