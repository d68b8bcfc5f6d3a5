// Scales each row so that its largest magnitude is 448, and rounds it to float8_e4m3fn.
//
// A thread block takes a row, and reads it twice. The host gives it enough threads that the rows
// in flight fit the cache, so device memory is read once.
#pragma once

#include "opkit/dtypes.h"
#include "opkit/reductions.h"

namespace opkit {

// A row is `runs` runs of `Run` values. A scale is at least the least normal float, so that it has
// an inverse. A NaN stays one, and leaves its row's scale alone.
template <int Threads, int Run, class T>
OPKIT_DEVICE void quantize_row(const T* x, float8_e4m3fn* codes, float* scale, int64 runs) {
  const auto larger = [](float a, float b) { return fmaxf(a, b); };
  const auto read_row = [&](auto take) {
    const auto where = [&](int64 run) { return x + run * Run; };
    read_for_reduction<Run, 4, int64>(threadIdx.x, Threads, runs, where, take);
  };
  float most = 0;
  read_row([&](int, T value) { most = larger(most, fabsf(value)); });
  const float step = larger(block_reduce<Threads>(most, larger) / 448, 0x1p-126f);
  const float inverse = 1 / step;
  if (threadIdx.x == 0) *scale = step;
  Vector<float8_e4m3fn, Run> rounded;
  codes += threadIdx.x * Run;
  read_row([&](int i, T value) {
    rounded.at[i] = float(value) * inverse;
    if (i == Run - 1) store_vector(codes, rounded), codes += Threads * Run;
  });
}

}  // namespace opkit
