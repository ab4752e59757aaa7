"""tosa in LLVM 19's and in 22's spelling. An op prints in the one that it was read in."""
