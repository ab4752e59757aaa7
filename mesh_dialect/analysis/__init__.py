"""Bytes, FLOPs and peak memory of a per-device program."""
