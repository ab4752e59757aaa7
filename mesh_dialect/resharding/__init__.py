"""The cost model, and the planner that makes every change of sharding."""
