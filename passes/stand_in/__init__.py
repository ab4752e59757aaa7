"""Standing in for mlir-opt: its test passes, and our results in the form that it gives them."""
