// Split-K: several blocks each sum a share of k into a layer of the workspace, and a second kernel
// adds the layers. No atomics take part, so the order of the sum, and the result, never vary.
#pragma once

#include "opkit/product.h"

namespace opkit {

template <class Index>
struct GemmShape {
  Index m, n, k;
  Index splits, share;  // k is cut into `splits` shares; the last may be shorter

  struct Part {
    Index batch, first, depth;
  };

  OPKIT_DEVICE Part part(uint32 layer) const {
    if (splits == 1) return {Index(layer), 0, k};  // spares a division before the first load
    const Index first = layer % uint32(splits) * share;
    return {Index(layer / uint32(splits)), first, lesser(share, k - first)};
  }
};

// `partial` holds (batch, split, m, n rounded up to 4). A column of blockDim.y threads shares the
// splits of four neighbouring outputs, since small outputs come with hundreds of splits.
template <class Sum, class Index, class Out>
OPKIT_DEVICE void add_splits(const Sum* partial, const Out& out, const GemmShape<Index>& shape,
                             Index batches) {
  const Index per_row = (shape.n + 3) / 4, per_layer = shape.m * per_row;
  const Index item = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const Index batch = item / per_layer, run = item % per_layer;
  const auto add = [](Vector<Sum, 4>& sum, const Vector<Sum, 4>& term) {
    OPKIT_UNROLL
    for (int i = 0; i < 4; ++i) sum.at[i] += term.at[i];
  };

  await_previous_launch();
  Vector<Sum, 4> sum = {};
  for (Index split = threadIdx.y; batch < batches && split < shape.splits; split += blockDim.y) {
    add(sum, load_vector<4>(partial + ((batch * shape.splits + split) * per_layer + run) * 4));
  }
  if (blockDim.y > 1) {
    auto* const sums = shared_memory<Vector<Sum, 4>>() + threadIdx.x;
    sums[threadIdx.y * blockDim.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0) return;
    for (uint32 y = 1; y < blockDim.y; ++y) add(sum, sums[y * blockDim.x]);
  }
  const Index column = run % per_row * 4;
  if (batch < batches) out.store(batch, run / per_row, column, sum, saturate(shape.n - column));
}

}  // namespace opkit
