"""`opkit.matmul`: the rules of `np.matmul`, on whichever `Gemm` is fastest."""
