import numpy as np

import opkit

rng = np.random.default_rng(0)
x, w = rng.standard_normal((2, 256, 256), np.float32)

layout = opkit.BlockLayout.from_mask(rng.random((8, 8)) < 0.25, block=32)
values = layout.pack(w, drop=True)  # keeps a quarter of w's 32 x 32 blocks
y = opkit.BlockSparseDot(256, layout)(x, values)  # NumPy in, NumPy out; torch in, torch out

np.testing.assert_allclose(y, x @ layout.unpack(values), atol=1e-4)
print("The result agrees with NumPy.")
