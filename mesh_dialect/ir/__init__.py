"""The `mesh` dialect, its records, and helpers for types, symbols and regions."""
