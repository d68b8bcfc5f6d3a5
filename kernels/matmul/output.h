// The output of a matmul: scales finished accumulators, applies the epilogue, and stores them.
#pragma once

#include "opkit/matmul/matrix.h"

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
      if (i < count) run.at[i] = convert<T>(from[i * step()]);  // a true byte need not be 1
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

// An operand of an epilogue. It may be the same for all rows, or for all columns.
template <class T, class Index, Access How, bool ByRow, bool ByColumn>
struct Extra {
  Rows<T, Index, How> values;

  template <int N>
  OPKIT_DEVICE Vector<T, N> load(Index batch, Index row, Index column, int count) const {
    if (ByColumn) return values.template load<N>(batch, ByRow ? row : 0, column, count);
    const T value = values.template load<1>(batch, ByRow ? row : 0, 0, count).at[0];
    Vector<T, N> run;
    OPKIT_UNROLL
    for (int i = 0; i < N; ++i) run.at[i] = value;
    return run;
  }
};

// Applies Function to an accumulator and its extra operands, which lie in memory last to first.
template <class Function, class... Extras>
struct Epilogue {
  template <class Acc, int N, class... Runs>
  OPKIT_DEVICE void apply(int64, int64, int64, Vector<Acc, N>& run, int, Runs... extras) const {
    OPKIT_UNROLL
    for (int i = 0; i < N; ++i) run.at[i] = Acc(Function{}(run.at[i], extras.at[i]...));
  }
};

template <class Function, class First, class... Rest>
struct Epilogue<Function, First, Rest...> : Epilogue<Function, Rest...> {
  First first;

  template <class Acc, int N, class... Runs>
  OPKIT_DEVICE void apply(int64 batch, int64 row, int64 column, Vector<Acc, N>& run, int count,
                          Runs... earlier) const {
    Epilogue<Function, Rest...>::apply(batch, row, column, run, count, earlier...,
                                       first.template load<N>(batch, row, column, count));
  }
};

struct Identity {
  template <class Acc>
  OPKIT_DEVICE Acc operator()(Acc sum) const {
    return sum;
  }
};

enum Scaling {
  kPlain,    // acc
  kScaled,   // alpha * acc
  kBlended,  // alpha * acc + beta * out, where out is not read if beta is zero
};

template <class Out, Scaling How, class Function = Identity, class... Extras>
struct Output : Epilogue<Function, Extras...> {
  using Element = typename Out::Element;
  static constexpr bool kReads = How == kBlended || sizeof...(Extras) > 0;

  Out out;
  float alpha, beta;

  // The results for a run of accumulators, not yet rounded.
  template <class Acc, int N>
  OPKIT_DEVICE Vector<Acc, N> finish(int64 batch, int64 row, int64 column, Vector<Acc, N> run,
                                     int count) const {
    OPKIT_UNROLL
    for (int i = 0; How != kPlain && i < N; ++i) run.at[i] *= Acc(alpha);
    if (How == kBlended && beta != 0) {
      const auto old = out.template load<N>(batch, row, column, count);
      OPKIT_UNROLL
      for (int i = 0; i < N; ++i) run.at[i] = multiply_add(Acc(beta), Acc(old.at[i]), run.at[i]);
    }
    this->apply(batch, row, column, run, count);
    return run;
  }

  template <class Acc, int N>
  OPKIT_DEVICE void store_finished(int64 batch, int64 row, int64 column,
                                   const Vector<Acc, N>& results, int count) const {
    Vector<Element, N> run;
    OPKIT_UNROLL
    for (int i = 0; i < N; ++i) run.at[i] = results.at[i];
    out.store(batch, row, column, run, count);
  }

  template <class Acc, int N>
  OPKIT_DEVICE void store(int64 batch, int64 row, int64 column, const Vector<Acc, N>& acc,
                          int count) const {
    store_finished(batch, row, column, finish(batch, row, column, acc, count), count);
  }
};

}  // namespace opkit
