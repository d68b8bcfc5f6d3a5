// The forms in which matrix cores take operands.
#pragma once

#include "opkit/dtypes.h"

namespace opkit {

// How an operand's values are held in 16-bit words.
enum Scheme {
  kWhole,   // 16-bit floats as they are
  kTf32,    // float32 rounded to TF32: two words a value, and k must be the fastest axis
  kThirds,  // float32 as the sum of three bfloat16, side by side in each row
  kE4m3,    // 8-bit values: two a word, and k must be the fastest axis
  kE5m2,
  kInt8,
};

// Tensor cores may keep as few as 14 bits of a sum of 8-bit floats. So they sum at most 128 values
// of k, and the FMA units add up those partial sums.
template <Scheme How>
constexpr bool kPromoted = How == kE4m3 || How == kE5m2;
template <Scheme How>
constexpr int kPerWord = kPromoted<How> || How == kInt8 ? 2 : 1;

// Whether wgmma can take an operand in shared memory whose fastest axis is not k.
template <Scheme How>
constexpr bool kTransposable = How == kWhole || How == kThirds;

template <Scheme How>
struct AccumulatorOf {
  using Type = float;
};
template <>
struct AccumulatorOf<kInt8> {
  using Type = int32;
};
template <Scheme How>
using Accumulator = typename AccumulatorOf<How>::Type;

}  // namespace opkit
