"""The Numba CUDA source of the kernels in ../ptx. Only `make ptx` imports it."""
