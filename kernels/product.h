// The output of a matmul: what becomes of finished sums on their way to memory.
#pragma once

#include "opkit/matrix.h"

namespace opkit {

// A batch of matrices, read and written in runs of N along a row, of which the first `count` exist.
// A run's `column` is a multiple of N.
template <class T, class Index, Access How>
struct Rows {
  using Element = T;

  T* data;
  Index batch_stride, row_stride, column_stride;

  OPKIT_DEVICE T* at(Index batch, Index row, Index column) const {
    return data + batch * batch_stride + row * row_stride + column * step();
  }

  template <int N>
  OPKIT_DEVICE Vector<T, N> load(Index batch, Index row, Index column, int count) const {
    const T* const from = at(batch, row, column);
    if (How == kVectors && count >= N) return load_vector<N>(from);
    Vector<T, N> run = {};
    OPKIT_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) run.at[i] = from[i * step()];
    }
    return run;
  }

  template <int N>
  OPKIT_DEVICE void store(Index batch, Index row, Index column, const Vector<T, N>& run,
                          int count) const {
    T* const to = at(batch, row, column);
    if (How == kVectors && count >= N) return store_vector(to, run);
    OPKIT_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i < count) to[i * step()] = run.at[i];
    }
  }

 private:
  OPKIT_DEVICE Index step() const { return How == kStrided ? column_stride : 1; }
};

enum Scaling {
  kPlain,    // the sum
  kScaled,   // alpha * sum
  kBlended,  // alpha * sum + beta * (what was there), which is not read if beta is zero
};

template <class Out, Scaling How>
struct Product {
  using Element = typename Out::Element;

  Out out;
  float alpha, beta;

  // The results for a run of sums, not yet rounded.
  template <class Sum, int N>
  OPKIT_DEVICE Vector<Sum, N> finish(int64 batch, int64 row, int64 column, Vector<Sum, N> run,
                                     int count) const {
    OPKIT_UNROLL
    for (int i = 0; How != kPlain && i < N; ++i) run.at[i] *= alpha;
    if (How == kBlended && beta != 0) {
      const auto old = out.template load<N>(batch, row, column, count);
      OPKIT_UNROLL
      for (int i = 0; i < N; ++i) run.at[i] = multiply_add(Sum(beta), Sum(old.at[i]), run.at[i]);
    }
    return run;
  }

  template <class Sum, int N>
  OPKIT_DEVICE void store(int64 batch, int64 row, int64 column, const Vector<Sum, N>& sums,
                          int count) const {
    const auto results = finish(batch, row, column, sums, count);
    Vector<Element, N> run;
    OPKIT_UNROLL
    for (int i = 0; i < N; ++i) run.at[i] = results.at[i];
    out.store(batch, row, column, run, count);
  }
};

}  // namespace opkit
