// The small kernels before and after a pass. Their thread blocks have kSmallThreads.
#pragma once

#include "opkit/attention/softmax.h"
#include "opkit/reductions.h"

namespace opkit::attention {

constexpr int kSmallThreads = 256, kLanesPerRow = 8;

// What passes read from the workspace.
template <class Form>
struct Preparation {
  using T = typename Form::Element;

  Side<typename Form::Id> sides[2];
  int32 batches;
  uint32* counters;  // two, or null

  // A backward pass's statistics are two planes with a row for each head: the log-sum-exp in base
  // two, and delta, which is the output times its gradient, less the log-sum-exp's gradient.
  float* statistics;
  int32 plane;
  Divisor<int32> pitch, heads;
  Rows<const T> out, d_out;
  const float *lse, *d_lse;

  template <bool Backward>
  OPKIT_DEVICE void run() const {
    allow_next_launch();
    const int64 thread = int64(blockIdx.x) * kSmallThreads + threadIdx.x;
    if (counters && thread < 2) counters[thread] = 0;
    if constexpr (Form::kSegmented) find_range(sides[0], thread), find_range(sides[1], thread);
    if constexpr (Backward) find_statistics(thread / kLanesPerRow);
  }

 private:
  OPKIT_DEVICE void find_range(const Side<typename Form::Id>& side, int64 index) const {
    const int each = side.spans * IdRange::kInSpan, count = batches * each;
    if (index - threadIdx.x >= count) return;
    const int at = lesser<int64>(index, count - 1), batch = at / each, place = at % each;
    IdRange range;
    OPKIT_UNROLL
    for (int i = 0; i < IdRange::kLines; ++i) {
      const typename Form::Id id = side.id(batch, place * IdRange::kLines + i);
      const int32 narrow = lesser<uint64>(id, IdRange::kMost);
      range.include(id >= 0 ? IdRange{narrow, narrow, narrow == IdRange::kMost}
                            : IdRange{IdRange::kMost, -1, 1});
    }
    const IdRange all = {wave_reduce(range.least, lesser<int32>, IdRange::kInSpan),
                         wave_reduce(range.most, greater<int32>, IdRange::kInSpan), 1};
    if (index >= count) return;
    side.ranges[at] = range;
    if (at % IdRange::kInSpan == 0) side.span_ranges[at / IdRange::kInSpan] = all;
  }

  OPKIT_DEVICE void find_statistics(int64 index) const {
    const int at = lesser<int64>(index, plane), line = pitch.remainder(at),
              row = pitch.quotient(at);
    const int batch = heads.quotient(row), head = heads.remainder(row);
    const bool exists = at < plane && line < sides[0].length;
    float delta = 0;
    OPKIT_UNROLL
    for (int left = 0; left < Form::kD; left += 8 * kLanesPerRow) {
      const int column = left + threadIdx.x % kLanesPerRow * 8;
      if (!exists || column >= Form::kD) continue;
      const auto a = load_vector<8>(out.at(batch, head, line) + column);
      const auto b = load_vector<8>(d_out.at(batch, head, line) + column);
      OPKIT_UNROLL
      for (int i = 0; i < 8; ++i) delta = fmaf(a.at[i], b.at[i], delta);
    }
    delta = wave_reduce(delta, [](float a, float b) { return a + b; }, kLanesPerRow);
    if (at == plane || threadIdx.x % kLanesPerRow) return;
    const int query = row * sides[0].length + line;
    statistics[at] = exists ? lse[query] * kLog2E : 0;
    statistics[int64(plane) + at] = exists && d_lse ? delta - d_lse[query] : delta;
  }
};

// A thread block joins one query's partial results, of which there are at most kSmallThreads.
template <class Form>
struct Joining {
  using T = typename Form::Element;

  const typename Softmax<Form, 16>::Partial* partials;
  Rows<T> out;
  float* lse;
  int32 splits;
  Divisor<int32> queries, heads;

  OPKIT_DEVICE void run() const {
    await_previous_launch();
    __shared__ float factors[kSmallThreads];
    const auto* const own = partials + int64(blockIdx.x) * splits;
    const Running part =
        threadIdx.x < splits ? own[threadIdx.x].running : Running{minus_infinity(), 0};
    Running all = {
        block_reduce<kSmallThreads>(part.top, [](float a, float b) { return fmaxf(a, b); })};
    const float factor = factors[threadIdx.x] = power_of_two(part.top - all.base());
    all.sum =
        block_reduce<kSmallThreads>(part.sum * factor, [](float a, float b) { return a + b; });
    if (threadIdx.x >= Form::kD) return;
    float value = 0;
    OPKIT_NO_UNROLL
    for (int first = 0; first < splits; first += 16) {
      OPKIT_UNROLL  // past the last split, the factors are zero
          for (int i = first; i < first + 16; ++i) value =
              fmaf(own[lesser(i, splits - 1)].out[threadIdx.x], factors[i], value);
    }
    const int row = queries.quotient(blockIdx.x), line = queries.remainder(blockIdx.x);
    out.at(heads.quotient(row), heads.remainder(row), line)[threadIdx.x] = all.normalised(value);
    if (lse && threadIdx.x == 0) lse[blockIdx.x] = all.log_sum_exp();
  }
};

}  // namespace opkit::attention
