"""silu(x @ gate.T) * (x @ up.T) in one kernel, on the tensor cores of NVIDIA and AMD."""

from dataclasses import dataclass

import numpy as np

import opkit
import opkit.testing
from opkit import Config, Launch, Operand, Pointer
from opkit.primitives import integer

KERNEL = """using namespace opkit;
constexpr int kThreads = kRows / 32 * kWaveSize;  // each wave has 32 x 64 of both products
extern "C" __global__ void __launch_bounds__(kThreads) gated_matmul(
    const bfloat16* x, const bfloat16* gate, const bfloat16* up, bfloat16* y, int m, int n, int k) {
  using Stage = SharedTile<bfloat16, 128 + kRows, 64, kSwizzled>;  // rows of gate, of up and of x
  const int64 top = blockIdx.x * kRows, left = blockIdx.y * 64;
  const int row = threadIdx.x / kWaveSize * 32;
  Accumulators<32, 128> both = {};
  swizzled_pipeline<Stage, kStages>((k + 63) / 64, [&](int step, Stage stage) {
    const int done = step * 64;
    stage.part<64>(0).load<kThreads>(gate + left * k + done, k, n - left, k - done);
    stage.part<64>(64).load<kThreads>(up + left * k + done, k, n - left, k - done);
    stage.part<kRows>(128).load<kThreads>(x + top * k + done, k, m - top, k - done);
  }, [&](int, Stage stage) {
    multiply_together(both, stage.part<32>(128 + row), stage.part<128>(0).transposed());
  });
  auto gated = both.columns<64>(0), raised = both.columns<64>(64);
  gated.map([&](float g, Place place) { return g / (1 + __expf(-g)) * raised.at[place.index]; });
  gated.store(y + (top + row) * n + left, int64(n), m - top - row, n - left);
}"""


@dataclass(frozen=True)
class GatedMatmul(opkit.Operator):
    m: int
    n: int
    k: int

    runtime_sizes = ("m",)

    @property
    def inputs(self):
        rows = {"x": self.m, "gate": self.n, "up": self.n}
        return [Operand(name, (count, self.k), "bfloat16") for name, count in rows.items()]

    @property
    def outputs(self):
        return [Operand("y", (self.m, self.n), "bfloat16")]

    def is_available(self, target):
        if not target.features & {"mma.sync", "mfma"}:
            return opkit.Verdict("it has no matrix instruction")
        return opkit.Verdict("n and k must be multiples of 8" if self.n % 8 or self.k % 8 else None)

    def search_space(self, target):
        space = [Config(rows=r, stages=s) for r, s in ((128, 3), (128, 2), (256, 3))]
        return [c for c in space if shared_bytes(c) <= target.shared_bytes_per_block]

    def source(self, target, config):
        constants = f"constexpr int kRows = {config.rows}, kStages = {config.stages};"
        return f'#include "opkit/warpgroup.h"\n{constants}\n{KERNEL}'

    def launches(self, target, config):
        arguments = *map(Pointer, self.specs), *map(integer, (self.m, self.n, self.k))
        grid = -(-self.m // config.rows), -(-self.n // 64)
        threads = config.rows // 32 * target.wave_size
        return [Launch("gated_matmul", grid, threads, arguments, shared_bytes=shared_bytes(config))]

    def reference(self, x, gate, up, out=None):
        gated, raised = (x.astype(np.float64) @ w.astype(np.float64).T for w in (gate, up))
        return gated * (1 + np.tanh(gated / 2)) / 2 * raised


def shared_bytes(config):
    return config.stages * (128 + config.rows) * 64 * 2


if __name__ == "__main__":
    opkit.testing.check_operator(GatedMatmul(150, 72, 136), max_configs=1, targets=[])
    print("The result agrees with NumPy.")
