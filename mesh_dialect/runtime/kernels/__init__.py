"""What each op computes, in NumPy: one module per dialect, loaded on first use."""
