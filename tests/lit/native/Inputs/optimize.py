"""Prints a module after the rewrites of native code, which are no pass of mesh-opt."""

import sys

from mesh_dialect import print_module, read_module
from mesh_dialect.backends.llvm.rewrites import optimize

module = read_module(sys.stdin.read())
optimize(module)
print(print_module(module))
