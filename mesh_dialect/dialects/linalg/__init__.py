"""linalg as LLVM 19 and 22 have it, on xDSL's classes so that its lowerings still apply."""
