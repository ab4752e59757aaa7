"""The `mesh` dialect."""
