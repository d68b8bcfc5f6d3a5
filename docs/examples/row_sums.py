"""A tunable operator of your own: the sum of each row of a matrix, one wave for a row."""

from dataclasses import dataclass

import numpy as np

import opkit
from opkit import Config, Launch, Operand, Pointer

KERNEL = """
#include "opkit/portable.h"
using opkit::int64;

extern "C" __global__ void row_sums(const float* x, float* y, int64 rows, int64 columns,
                                    int64 pitch) {
  const int64 row = int64(blockIdx.x) * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  float sum = 0;
  for (int64 i = threadIdx.x; i < columns; i += opkit::kWaveSize) sum += x[row * pitch + i];
  for (int mask = opkit::kWaveSize / 2; mask > 0; mask /= 2) sum += opkit::shuffle_xor(sum, mask);
  if (threadIdx.x == 0) y[row] = sum;
}
"""


@dataclass(frozen=True)
class RowSums(opkit.Operator):
    rows: int
    columns: int

    @property
    def inputs(self):
        return [Operand("x", (self.rows, self.columns), "float32", layout="rows")]

    @property
    def outputs(self):
        return [Operand("y", self.rows, "float32")]

    def search_space(self, target):
        return [Config(waves=waves) for waves in (4, 8, 2, 1)]

    def source(self, target, config):
        return KERNEL

    def launches(self, target, config):
        sizes = self.rows, self.columns, self.specs["x"].strides[0]
        arguments = Pointer("x"), Pointer("y"), *map(np.int64, sizes)
        grid = -(-self.rows // config.waves)
        return [Launch("row_sums", grid, (target.wave_size, config.waves), arguments)]

    def reference(self, x, out=None):
        return x.sum(axis=1, dtype=np.float64)


if __name__ == "__main__":
    op = RowSums(37, 1000)
    print(op.tune())
    x = np.random.default_rng(0).standard_normal((37, 1000), np.float32)
    np.testing.assert_allclose(op(x), op.reference(x), atol=1e-4)
    print("The result agrees with NumPy.")
