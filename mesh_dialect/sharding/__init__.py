"""Meshes, shardings and tiles as plain values, without any IR."""
