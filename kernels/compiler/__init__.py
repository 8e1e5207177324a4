"""Compiling CPU kernels with Numba. A process whose cache is warm never imports this."""
