"""The Numba kernels and oneDNN products that `ops` uses on a CPU."""
