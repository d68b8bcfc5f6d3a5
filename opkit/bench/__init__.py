"""Benchmarks: opkit beside its peers, in one process, with every result checked first."""
