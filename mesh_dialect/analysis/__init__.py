"""Facts read off a program: calls, trip counts, dependence, bytes, FLOPs and peak memory."""
