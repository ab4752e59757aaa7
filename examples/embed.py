"""Our pass inside a plain xDSL pipeline: python examples/embed.py examples/mlp.mlir"""

import sys
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects import arith, builtin, func, linalg
from xdsl.parser import Parser
from xdsl.passes import PassPipeline
from xdsl.transforms.canonicalize import CanonicalizePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination

from mesh_dialect import MeshDialect, MeshError, PartitionPass

ctx = Context()
for dialect in (builtin.Builtin, func.Func, arith.Arith, linalg.Linalg, MeshDialect):
    ctx.load_dialect(dialect)

module = Parser(ctx, Path(sys.argv[1]).read_text(), sys.argv[1]).parse_module()
pipeline = PassPipeline((PartitionPass(), CanonicalizePass(), CommonSubexpressionElimination()))
try:
    pipeline.apply(ctx, module)
except MeshError as error:
    sys.exit(str(error))  # The module is as it was.
print(module)
