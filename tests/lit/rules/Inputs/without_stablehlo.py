"""Prints the rules of a file, as read by an embedder who loads only xDSL's own dialects."""

import sys
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func
from xdsl.parser import Parser

from mesh_dialect.passes.print_rules import PrintRulesPass

ctx = Context(allow_unregistered=True)
ctx.load_dialect(Builtin)
ctx.load_dialect(Func)
PrintRulesPass().apply(ctx, Parser(ctx, Path(sys.argv[1]).read_text()).parse_module())
