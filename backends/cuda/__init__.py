"""NVIDIA GPUs, through cuda-python."""
