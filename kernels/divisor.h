// Division by a number that is known only at run time, as a multiplication and a shift.
// `opkit.primitives.divisor` makes the argument.
#pragma once

#include "opkit/portable.h"

namespace opkit {

template <class Index>
struct UnsignedOf {
  using Type = uint32;
};
template <>
struct UnsignedOf<int64> {
  using Type = uint64;
};
template <class Index>
using Unsigned = typename UnsignedOf<Index>::Type;

// `Index` is int32 or int64. The quotient is exact for every dividend that is not negative.
template <class Index>
struct Divisor {
  Index value;
  Unsigned<Index> multiplier;  // 2^(bits - 1 + shift) / value, rounded up
  int shift;                   // log2(value), rounded up

  OPKIT_DEVICE Index quotient(Index x) const {
    if constexpr (sizeof(Index) == 4) {
      return __umulhi(2 * uint32(x), multiplier) >> shift;
    } else {
      return __umul64hi(2 * uint64(x), multiplier) >> shift;
    }
  }
  OPKIT_DEVICE Index remainder(Index x) const { return x - quotient(x) * value; }
};

}  // namespace opkit
