// Rewrites a factor into the workspace, in a form that tensor cores can take: aligned rows of
// 16-bit words. A thread moves eight values, and neighbouring threads follow the source's layout.
#pragma once

#include "opkit/matrix.h"

namespace opkit {

enum Scheme {
  kWhole,   // 16-bit floats as they are
  kTf32,    // float32 rounded to TF32: two words a value, and k must be the fastest axis
  kThirds,  // float32 as the sum of three bfloat16, side by side in each row
};

constexpr int planes(Scheme scheme) { return scheme == kThirds ? 3 : 1; }

// Of the nine products of thirds, six matter. That of the leading thirds is summed apart: tensor
// cores cut their sums towards zero, so it passes through them only in short stretches. It also
// holds all the infinities, which in the others may have met a zero or the opposite sign.
OPKIT_DEVICE float join_thirds(float leading, float others) {
  return fabsf(leading) <= 0x1.fffffep127f ? leading + others : leading;
}

// Rounds away the last `bits` bits, but never to an infinity or to zero.
OPKIT_DEVICE float leading_part(float x, int bits) {
  const uint32 word = __float_as_uint(x), size = word & 0x7fffffff, unit = 1u << bits;
  if (size >= 0x7f800000) return x != x ? __uint_as_float(0x7fc00000) : x;
  const uint32 rounded = lesser(size + unit / 2, 0x7f7fffffu) & -unit;
  return __uint_as_float(word & 0x80000000 | (size && !rounded ? unit : rounded));
}

// The source's k is the axis that becomes the fastest. A packed row has `runs` runs in each plane,
// and zeros past `depth`.
template <Scheme How, class Source, class T, class Index>
OPKIT_DEVICE void pack(const Source& source, T* to, Index batches, Index lines, Index depth,
                       Index runs) {
  const Index item = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const Index batch = item / (lines * runs), rest = item % (lines * runs);
  const Index line = Source::kAlongK ? rest / runs : rest % lines;
  const Index run = Source::kAlongK ? rest % runs : rest / lines;
  allow_next_launch();
  if (batch >= batches) return;

  const auto* const from = source.data + batch * source.batch_stride + source.offset(line, 8 * run);
  const int count = saturate(depth - 8 * run);
  Vector<typename Source::Element, 8> values = {};
  if (Source::kAlongK && Source::kAccess == kVectors && count >= 8) {
    values = load_vector<8>(from);
  } else {
    OPKIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i < count) values.at[i] = from[source.offset(0, i)];
    }
  }

  to += ((batch * lines + line) * planes(How) * runs + run) * 8;
  OPKIT_UNROLL
  for (int plane = 0; plane < planes(How); ++plane) {
    Vector<T, 8> part;
    OPKIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (How == kWhole) {
        part.at[i] = values.at[i];
      } else {
        part.at[i] = plane ? values.at[i] : leading_part(values.at[i], How == kTf32 ? 13 : 16);
        values.at[i] -= part.at[i];
      }
    }
    store_vector(to + plane * runs * 8, part);
  }
  if (item == 0) await_previous_launch();  // which packed the other factor meanwhile
}

}  // namespace opkit
