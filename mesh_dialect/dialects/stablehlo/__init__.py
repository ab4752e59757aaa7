"""StableHLO, and the chlo and sdy (Shardy) ops that JAX emits with it."""
