"""A split that we undo for want of something is never silent, and any other gather is."""

import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from partitioning import collectives_in, tensor
from xdsl.context import Context

from mesh_dialect import MeshWarning, PartitionPass, PropagationPass, read_module

X, DYNAMIC, ROW = "tensor<8x6xf32>", "tensor<?x6xf32>", "tensor<6xf32>"


def program(body, type_, result, sharding="[[0]]", mesh="4", arguments=""):
    """`body` computes %y from %x, which is split."""
    return f"""mesh.mesh @m(shape = {mesh})
    func.func @main(%a: {type_}, %i: index, %f: f32, %s: tensor<f32>{arguments}) -> {result} {{
      %x = mesh.shard %a to <@m, {sharding}> : {type_}
      {body}
      return %y : {result}
    }}"""


def warned(text, pass_=PartitionPass):
    module = read_module(text)
    with warnings.catch_warnings(record=True, action="always", category=MeshWarning) as caught:
        pass_().apply(Context(), module)
    return module, [each.message for each in caught]


def reduce(combiner, operand="%x"):
    return f"""
      %y = stablehlo.reduce({operand} init: %s) across dimensions = [0] : ({X}, tensor<f32>) -> {ROW}
      reducer(%p: tensor<f32>, %q: tensor<f32>) {{
        %r = stablehlo.{combiner} %p, %q : tensor<f32>
        stablehlo.return %r : tensor<f32>
      }}"""


def generic(index, body, iterator="parallel", output="(i, j)", type_=X):
    result = X if output == "(i, j)" else ROW
    text = f"""%e = tensor.splat %f : {result}
      %y = linalg.generic {{indexing_maps = [affine_map<(i, j) -> ({index}, j)>, affine_map<(i, j) -> {output}>],
        iterator_types = ["{iterator}", "parallel"]}} ins(%x : {type_}) outs(%e : {result}) {{
      ^bb0(%p: f32, %q: f32):
        {body}
        linalg.yield %r : f32
      }} -> {result}"""
    return program(text, type_, result)


def reshape(old, new, sharding):
    old, new = tensor(old), tensor(new)
    return program(f"%y = stablehlo.reshape %x : ({old}) -> {new}", old, new, sharding)


def loop(rows):
    """Each trip reads rows, and what the trip before it gave."""
    tile = f"tensor<{rows}x6xf32>"
    text = f"""%c0 = arith.constant 0 : index
      %c8 = arith.constant 8 : index
      %step = arith.constant {rows} : index
      %e = tensor.splat %f : {tile}
      %y = scf.for %k = %c0 to %c8 step %step iter_args(%h = %e) -> ({tile}) {{
        %t = tensor.extract_slice %x[%k, 0] [{rows}, 6] [1, 1] : {X} to {tile}
        %n = math.atan2 %h, %t : {tile}
        scf.yield %n : {tile}
      }}"""
    return program(text, X, tile)


SORT = f"""%y = "stablehlo.sort"(%x) <{{dimension = 0 : i64}}> ({{
  ^bb0(%p: tensor<f32>, %q: tensor<f32>):
    %r = stablehlo.compare LT, %p, %q : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %r : tensor<i1>
  }}) : ({X}) -> {X}"""
SIZE = "a size is `?`"
WASTE = {
    "slice": (
        program(f"%y = tensor.extract_slice %x[%i, 0] [%i, 6] [2, 1] : {DYNAMIC} to {DYNAMIC}", DYNAMIC, DYNAMIC),
        "tensor.extract_slice", SIZE,
    ),
    "stride": (
        program(f"%y = tensor.extract_slice %x[0, 0] [4, 6] [%i, 1] : {X} to tensor<4x6xf32>", X, "tensor<4x6xf32>"),
        "tensor.extract_slice", "stride",
    ),
    "strided update": (
        program(f"%e = tensor.splat %f : tensor<3x6xf32>\n%y = tensor.insert_slice %e into %x[0, 0] [3, 6] [%i, 1] : tensor<3x6xf32> into {X}", X, X),
        "tensor.insert_slice", "it has a stride",
    ),
    "concat": (
        program(f"%y = tensor.concat dim(0) %x, %x : ({DYNAMIC}, {DYNAMIC}) -> {DYNAMIC}", DYNAMIC, DYNAMIC),
        "tensor.concat", SIZE,
    ),
    "pad": (
        program(f"%y = tensor.pad %x low[%i, 0] high[0, 0] {{\n^bb0(%p: index, %q: index):\ntensor.yield %f : f32\n}} : {X} to {DYNAMIC}", X, DYNAMIC),
        "tensor.pad", "no constant",
    ),
    "extract": (program(f"%y = tensor.extract %x[%i, %i] : {DYNAMIC}", DYNAMIC, "f32"), "tensor.extract", SIZE),
    "argmax": (
        program(f"%y = tosa.argmax %x {{axis = 0 : i32}} : ({DYNAMIC}) -> tensor<6xi32>", DYNAMIC, "tensor<6xi32>"),
        "tosa.argmax", SIZE,
    ),
    "reducer": (program(reduce("atan2"), X, ROW), "stablehlo.reduce", "no collective"),
    "linalg reducer": (
        generic("i", "%r = math.atan2 %p, %q : f32", "reduction", "(j)"), "linalg.generic", "no collective",
    ),
    "index": (generic("(i * 3) mod 8", "%r = arith.negf %p : f32"), "linalg.generic", "its index"),
    "body": (
        generic("i", "vector.print %p : f32\n%r = arith.negf %p : f32"), "linalg.generic", "its body holds vector.print",
    ),
    "loop": (loop(2), "tensor.extract_slice", "a loop walks"),
    "mesh axis": (
        program(f"%y = tosa.reverse %x {{axis = 0 : i32}} : ({X}) -> {X}", X, X, mesh="?"),
        "tosa.reverse", "mesh axis is `?`",
    ),
    "uneven": (
        program("%y = stablehlo.custom_call @Qr(%x) : (tensor<5x1x1xf32>) -> tensor<5x1x1xf32>", "tensor<5x1x1xf32>", "tensor<5x1x1xf32>"),
        "stablehlo.custom_call", "4 devices do not divide 5",
    ),
    "diagonal": (
        generic("j", "%r = arith.negf %p : f32", type_="tensor<6x6xf32>"), "linalg.generic", "diagonal",
    ),
    "uneven reshape": (reshape((2, 7), (14,), "[[], [0]]"), "stablehlo.reshape", "do not divide 7"),
    "reshape with nothing shared": (reshape((4, 3), (3, 4), "[[0]]"), "stablehlo.reshape", "begins with"),
    "one axis of two": (program(reduce("atan2"), X, ROW, "[[0], [1]]", "2x3"), "stablehlo.reduce", "dimension 0"),
    "further down": (
        program(f"%e = math.exp %x : {X}{reduce('atan2', '%e')}", X, ROW), "stablehlo.reduce", "no collective",
    ),
}  # fmt: skip
QUIET = {
    "sort": program(SORT, X, X),
    "even reshape": reshape((8, 6), (48,), "[[0]]"),
    "sum": program(reduce("add"), X, ROW),
    "scan": loop(1),
    "another dimension is split": program(reduce("atan2"), X, ROW, "[[], [0]]"),
    "the user gathers": program(
        f"%w = mesh.shard %x to <@m, [[]]> annotate_for_users : {X}{reduce('atan2', '%w')}", X, ROW
    ),
    "a sort gathers first": program(SORT.replace("%y", "%z") + reduce("atan2", "%z"), X, ROW, mesh="8"),
    "weights are gathered by choice": program(
        f"""%b = mesh.shard %batch to <@m, [[0]]> : tensor<400x8xf32>
        %p = stablehlo.dot_general %b, %x, contracting_dims = [1] x [0] : (tensor<400x8xf32>, {X}) -> tensor<400x6xf32>
        %y = tensor.extract_slice %p[0, 0] [400, 2] [1, %i] : tensor<400x6xf32> to tensor<400x2xf32>""",
        X, "tensor<400x2xf32>", "[[], [0]]", "2", ", %batch: tensor<400x8xf32>",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", WASTE)
@pytest.mark.parametrize("pass_", [PartitionPass, PropagationPass])
def test_the_warning_names_the_op_and_the_cause(name, pass_):
    text, op, cause = WASTE[name]
    (warning,) = warned(text, pass_)[1]
    assert warning.message.startswith(op) and cause in warning.message
    assert op in text.split("\n")[warning.position.line - 1]


@pytest.mark.parametrize("name", QUIET)
def test_what_is_needed_or_chosen_gets_no_warning(name):
    assert warned(QUIET[name])[1] == []


MOVEMENTS = [
    "%y = tensor.extract_slice %x[1, 0] [%i, {columns}] [1, 1] : {x} to {y}",
    "%y = tensor.pad %x low[%i, 0] high[1, 0] {{\n^bb0(%p: index, %q: index):\ntensor.yield %f : f32\n}} : {x} to {y}",
    "%z = tensor.cast %x : {x} to {y}\n%y = tensor.concat dim(0) %x, %z : ({x}, {y}) -> {y}",
]


@pytest.mark.slow
@given(
    st.sampled_from([8, 12, "?"]),
    st.sampled_from([1, 6]),
    st.sampled_from(MOVEMENTS),
    st.sampled_from(["2", "4", "?"]),
)
@settings(max_examples=25, deadline=None)
def test_no_movement_gathers_in_silence(rows, columns, movement, mesh):
    x, y = tensor((rows, columns)), tensor(("?", columns))
    module, found = warned(program(movement.format(columns=columns, x=x, y=y), x, y, mesh=mesh))
    assert found or not collectives_in(module).keys() & {"all_gather", "all_to_all"}
