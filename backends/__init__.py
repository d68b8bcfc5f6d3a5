"""Backends compile, cache and launch kernels. They know no operator."""
