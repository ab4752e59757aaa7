"""NumPy kernels and the simulator."""
