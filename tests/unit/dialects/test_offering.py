"""With our plugin, xdsl-opt reads what our passes print, and all else as it did."""

from io import StringIO
from types import SimpleNamespace

import pytest
from partitioning import resharding
from random_programs import generate
from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.universe import XDSL_UNIVERSE, Universe

from mesh_dialect import print_module, read_module
from mesh_dialect.dialects import offering
from mesh_dialect.passes.registry import PASSES


def context(dialects):
    ctx = Context()
    for name, factory in dialects.items():
        ctx.register_dialect(name, factory)
    return ctx


PLUGGED = context(Universe.get_multiverse().all_dialects)


def read(text, ctx=PLUGGED):
    module = Parser(ctx, text).parse_module()
    module.verify()
    return module


def printed(module):
    Printer(stream := StringIO()).print_op(module)
    return stream.getvalue()


SHIFT = """mesh.mesh @m(shape = 2)
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = mesh.shift %x on @m mesh_axes = [0] shift_axis = 0 offset = 1 : tensor<4xf32> -> tensor<4xf32>
  return %y : tensor<4xf32>
}"""
PROGRAMS = {
    "shift": SHIFT,
    "buffers": """mesh.mesh @m(shape = 2)
    !strided = memref<8xf32, strided<[2]>>
    func.func @main(%a: memref<8xf32, 2>, %b: !strided) {
      %x = mesh.shard %a to <@m, [[0]]> : memref<8xf32, 2>
      linalg.negf ins(%x : memref<8xf32, 2>) outs(%b : !strided)
      return
    }""",
    "uneven": resharding([3], "[[0]]", "[[], [0]]", (7, 5)),
    "scalar": resharding([2], "[[]], partial = max[0]", "[[]]", ()),
    **{f"seed {seed}": generate(seed)[0] for seed in (3, 4)},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("target", ["shard", "mpi", "stablehlo"])
def test_what_our_passes_print_is_read_back(name, target):
    module = read_module(PROGRAMS[name])
    for each in ("mesh-partition", f"convert-mesh-to-{target}"):
        PASSES[each]()().apply(PLUGGED, module)
        module.verify()
    names = [op.name for op in module.walk()]
    for text in (printed(module), print_module(module)):
        assert [op.name for op in read(text).walk()] == names


def test_a_program_without_our_ops_prints_as_it_did():
    text = """func.func @f(%a: memref<4xf32>, %x: f32, %t: tensor<6xf32>, %s: tensor<2xindex>) {
      "memref.copy"(%a, %a) : (memref<4xf32>, memref<4xf32>) -> ()
      %0 = arith.cmpf olt, %x, %x fastmath<nnan> : f32
      %1 = tensor.expand_shape %t [[0, 1]] output_shape [2, 3] : tensor<6xf32> into tensor<2x3xf32>
      %2 = tensor.reshape %t(%s) : (tensor<6xf32>, tensor<2xindex>) -> tensor<2x3xf32>
      return
    }"""
    assert printed(read(text)) == printed(read(text, context(get_all_dialects())))


def test_another_plugin_keeps_its_dialect(monkeypatch):
    monkeypatch.setattr(XDSL_UNIVERSE, "all_dialects", get_all_dialects())
    plugin = offering.Plugin({})
    plugins = XDSL_UNIVERSE, plugin, Universe(all_dialects={"stablehlo": lambda: None})
    entries = [SimpleNamespace(load=lambda each=each: each) for each in plugins]
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: entries)
    assert {"mesh", "sdy"} <= plugin.all_dialects.keys()
    assert not {"stablehlo", "shard"} & plugin.all_dialects.keys()
