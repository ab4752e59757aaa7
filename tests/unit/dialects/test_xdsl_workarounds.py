"""What xDSL gets wrong and we get right. When a case fails here, its workaround can go."""

from io import StringIO

import pytest
from judges import GENERIC, mlir_opt
from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.transforms.canonicalize import CanonicalizePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination

from mesh_dialect import MeshError
from mesh_dialect.dialects.context import load_dialects
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module
from mesh_dialect.dialects.resources import forget_blobs

F, N, M = "tensor<2xf32>", "tensor<2xi32>", "tensor<2x2xf32>"
ID = "affine_map<(i) -> (i)>"


def attribute(text):
    return f"module attributes {{my.value = {text}}} {{}}"


def function(body):
    arguments = f"%f: {F}, %n: {N}, %m: {M}, %b: tensor<2xi1>, %h: tensor<2x2xf16>, %c: i1, %s: f32"
    return f"func.func @f({arguments}) {{\n{body}\nreturn\n}}"


def plain_context():
    ctx = Context()
    for name, factory in get_all_dialects().items():
        ctx.register_dialect(name, factory)
    return ctx


def xdsl_read(text, ctx=None):
    module = Parser(ctx or plain_context(), text).parse_module()
    module.verify()
    return module


def xdsl_round_trip(text, generic=False):
    stream, ctx = StringIO(), plain_context()
    printer = Printer(stream, print_generic_format=generic)
    printer.print_op(xdsl_read(text, ctx))
    printer.print_metadata(ctx.loaded_dialects)
    return stream.getvalue()


SEGMENTS = "operandSegmentSizes = array<i32: 2, 1>"
MAPS = ", ".join(f"affine_map<(m, n, k) -> ({index})>" for index in ("k, m", "k, n", "m, n"))
CHANGED = {
    "hex floats in dense": attribute("dense<0xFF800000> : tensor<f32>"),
    "signed zeros": attribute(f"dense<[0.0, -0.0]> : {F}"),
    "packed booleans": attribute('dense<"0x01"> : tensor<4xi1>'),
    "NaN payload": attribute("0x7C01 : f16"),
    "signalling NaN": attribute("0x7F800001 : f32"),
    "matmul's maps": function(
        f'%0 = "linalg.matmul"(%m, %m, %m) <{{indexing_maps = [{MAPS}], {SEGMENTS}}}> ({{\n'
        "^bb0(%x: f32, %y: f32, %z: f32):\n%p = arith.mulf %x, %y : f32\n"
        f"%q = arith.addf %z, %p : f32\nlinalg.yield %q : f32\n}}) : ({M}, {M}, {M}) -> {M}"
    ),
    "a declaration's attributes": "func.func private @f(f32 {my.note})",
    "attributes in front of generic": function(
        f'%0 = linalg.generic {{indexing_maps = [{ID}], iterator_types = ["parallel"], my.note}}'
        f" outs(%f : {F}) {{\n^bb0(%x: f32):\nlinalg.yield %x : f32\n}} -> {F}"
    ),
    "attributes that a printer omits": function(
        '%0 = "affine.apply"() <{map = affine_map<() -> (1)>}> {my.note} : () -> index'
    ),
    "attributes of a comparison": function(
        '%1 = "arith.cmpf"(%s, %s) <{predicate = 1}> {my.note} : (f32, f32) -> i1'
    ),
}
REFUSED = {
    "empty input": "",
    "float overflow": attribute("dense<1.0e39> : tensor<f32>"),
    "hex in array": attribute("array<f32: 0x7F800000>"),
    "alias after use": 'module {} loc(#a)\n#a = loc("f":1:2)',
    "location range": 'module {} loc("f":1:2 to :9)',
    "escaped UTF-8": '"func.func"() <{sym_name = "\\C3\\A9", function_type = () -> (), '
    'sym_visibility = "private"}> ({}) : () -> ()',
    "cast of a tensor": function(f"%0 = arith.sitofp %n : {N} to {F}"),
    "comparison of tensors": function(
        f"%0 = arith.cmpi eq, %n, %n : {N}\n%1 = arith.ori %0, %b : tensor<2xi1>"
    ),
    "select of tensors": function(f"%0 = arith.select %b, %f, %f : tensor<2xi1>, {F}"),
    "exact": function(f"%0 = arith.divsi %n, %n exact : {N}"),
    "remf": function(f"%0 = arith.remf %f, %f : {F}"),
    "erfc": function(f"%0 = math.erfc %f : {F}"),
    "matmul of mixed types": function(
        f"%0 = linalg.matmul ins(%h, %h : tensor<2x2xf16>, tensor<2x2xf16>) outs(%m : {M}) -> {M}"
    ),
    "matvec": function(f"%0 = linalg.matvec ins(%m, %f : {M}, {F}) outs(%f : {F}) -> {F}"),
    "short reduce": function(
        f"%0 = linalg.reduce {{ arith.addf }} ins(%m : {M}) outs(%f : {F}) dimensions = [0]"
    ),
    "attributes of empty": function(f"%0 = tensor.empty() {{my.note}} : {F}"),
    "bare result of if": function(
        "%0 = scf.if %c -> f32 { scf.yield %s : f32 } else { scf.yield %s : f32 }"
    ),
    "tosa": function(f"%0 = tosa.exp %f : ({F}) -> {F}"),
}
INVALID = {
    "use before definition": function("%0 = arith.negf %1 : f32\n%1 = arith.negf %s : f32"),
    "collapse": function(f"%0 = tensor.collapse_shape %m [[0, 1]] : {M} into tensor<5xf32>"),
    "slice": function(f"%0 = tensor.extract_slice %f[0] [1] [1] : {F} to {F}"),
    "yield of if": function(
        "%0 = scf.if %c -> (f32) { scf.yield %c : i1 } else { scf.yield %s : f32 }"
    ),
}


def assert_we_keep(text):
    assert mlir_opt(22, print_module(read_module(text)), GENERIC) == mlir_opt(22, text, GENERIC)


@pytest.mark.slow
@pytest.mark.parametrize("case", CHANGED)
def test_xdsl_changes_it_silently(case):
    text = CHANGED[case]
    assert mlir_opt(22, xdsl_round_trip(text), GENERIC) != mlir_opt(22, text, GENERIC)
    assert_we_keep(text)


@pytest.mark.parametrize("case", REFUSED)
def test_xdsl_refuses_it(case):
    with pytest.raises(Exception):  # noqa: B017
        xdsl_read(REFUSED[case])
    assert_we_keep(REFUSED[case])


@pytest.mark.parametrize("case", INVALID)
def test_xdsl_lets_it_through(case):
    xdsl_read(INVALID[case])
    with pytest.raises(MeshError):
        read_module(INVALID[case])


def test_xdsl_cannot_read_back_its_own_whole_floats():
    text = attribute("dense<1234567.0> : tensor<f32>")
    assert mlir_opt(22, xdsl_round_trip(xdsl_round_trip(text))) != mlir_opt(22, text)
    assert_we_keep(print_module(read_module(text)))


def test_xdsl_loses_the_blob_of_a_name_used_before():
    forget_blobs()
    template = attribute("dense_resource<w> : tensor<1xi8>")
    template += '{-# dialect_resources: { builtin: { w: "0x01000000BLOB" } } #-}'
    first, second = (template.replace("BLOB", blob) for blob in ("AA", "BB"))
    xdsl_round_trip(first)
    assert "BB" not in xdsl_round_trip(second)
    modules = [read_module(text) for text in (first, second)]
    assert "0x01000000AA" in print_module(modules[0])
    assert "0x01000000BB" in print_module(modules[1])


def test_xdsl_merges_regions_that_differ_in_a_type():
    branch = """%{0} = scf.if %c -> (f32) {{
      %narrow = arith.truncf %s : f32 to {0}
      %wide = arith.extf %narrow : {0} to f32
      scf.yield %wide : f32
    }} else {{ scf.yield %s : f32 }}"""
    text = f"""func.func @f(%c: i1, %s: f32) -> (f32, f32) {{
      {branch.format("f16")} {branch.format("bf16")}
      return %f16, %bf16 : f32, f32 }}"""
    for read, branches in ((xdsl_read, 1), (read_module, 2)):
        module = read(text)
        CommonSubexpressionElimination().apply(plain_context(), module)
        assert sum(op.name == "scf.if" for op in module.walk()) == branches


def test_an_embedders_parser_and_passes_get_our_ops():
    ctx = plain_context()
    ctx.get_op("arith.cmpi")
    load_dialects(ctx)
    module = xdsl_read(REFUSED["comparison of tensors"], ctx)
    CanonicalizePass().apply(ctx, module)
    module.verify()
    assert "arith.cmpi" not in str(module)
