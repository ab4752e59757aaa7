"""Engines that run a per-device program: MPI and XLA."""
