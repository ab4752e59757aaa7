"""Special floats come through partial values as they do on one device. NumPy gives the right ones."""

import numpy as np
import pytest
from partitioning import after, collectives_in

from mesh_dialect import MeshError, PartitionPass, PropagationPass, simulate

ROWS, ROW = "tensor<8x2xf32>", "tensor<2xf32>"
BIG = 2.0**127
GENERIC = f"""linalg.generic {{
    indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>, affine_map<(i) -> (i)>],
    iterator_types = ["parallel"]}} ins(%sum, %c : {ROW}, {ROW}) outs(%c : {ROW}) {{
  ^bb0(%x: f32, %y: f32, %out: f32):
    %z = FACTOR : f32
    %product = arith.mulf %x, %z : f32
    linalg.yield %product : f32
  }} -> {ROW}"""


def program(op, constant=1.0):
    """The result may stay partial, so that the solver would gain by passing the sum through `op`."""
    return f"""
mesh.mesh @m(shape = 4)
func.func @main(%a: {ROWS}, %b: {ROW}) -> {ROW} {{
  %rows = mesh.shard %a to <@m, [[0]]> : {ROWS}
  %whole = mesh.shard %b to <@m, [[]]> : {ROW}
  %zero = arith.constant dense<0.0> : {ROW}
  %c = arith.constant dense<{constant:e}> : {ROW}
  %sum = linalg.reduce {{ arith.addf }} ins(%rows : {ROWS}) outs(%zero : {ROW}) dimensions = [0]
  %five = arith.constant 5 : index
  %row = tensor.extract_slice %rows[%five, 0] [1, 2] [1, 1] : {ROWS} to {ROW}
  %0 = {op}
  %1 = mesh.shard %0 to <@m, [[]], partial = sum[0]> : {ROW}
  return %1 : {ROW}
}}"""


def rows(first, last):
    return np.array([[first] * 2, *[[0, 0]] * 4, [last] * 2, *[[0, 0]] * 2], np.float32)


CASES = {
    "times infinity": (f"arith.mulf %sum, %whole : {ROW}", 1, rows(2, -1), np.inf, np.inf),
    "by zero": (f"arith.divf %sum, %whole : {ROW}", 1, rows(2, -1), 0, np.inf),
    "times a finite value": (f"arith.mulf %whole, %sum : {ROW}", 1, rows(BIG, -BIG), 4, 0),
    "times a constant above 1": (f"arith.mulf %sum, %c : {ROW}", 4, rows(BIG, -BIG), 0, 0),
    "by a constant below 1": (f"arith.divf %sum, %c : {ROW}", 0.25, rows(BIG, -BIG), 0, 0),
    "times a constant that a body enlarges": (
        GENERIC.replace("FACTOR", "math.exp %y"),
        1,
        rows(BIG, -BIG),
        0,
        0,
    ),
    "times a constant in a map": (
        f"""linalg.map ins(%sum : {ROW}) outs(%c : {ROW}) (%x: f32) {{
          %four = arith.constant 4.0 : f32
          %product = arith.mulf %x, %four : f32
          linalg.yield %product : f32
        }}""",
        1,
        rows(BIG, -BIG),
        0,
        0,
    ),
    "a row by zero": (f"arith.divf %row, %whole : {ROW}", 1, rows(0, 3), 0, np.inf),
    "a row times infinity": (f"arith.mulf %row, %whole : {ROW}", 1, rows(0, 3), np.inf, np.inf),
}


@pytest.mark.parametrize("propagated", [False, True])
@pytest.mark.parametrize(("op", "constant", "a", "b", "right"), CASES.values(), ids=CASES)
def test_scaling_waits_for_the_reduction(op, constant, a, b, right, propagated):
    module = after(program(op, constant), *[PropagationPass()] * propagated, PartitionPass())
    (result,) = simulate(module, "main", [a, np.full(2, b, np.float32)]).results
    assert result.tolist() == [right] * 2


@pytest.mark.parametrize(
    ("op", "constant", "reductions"),
    [
        (f"arith.mulf %sum, %c : {ROW}", 0.5, 0),
        (f"arith.mulf %sum, %c : {ROW}", -0.5, 1),
        (f"arith.negf %sum : {ROW}", 1, 1),
        (f"arith.subf %whole, %sum : {ROW}", 1, 0),
        (f"arith.addf %row, %sum : {ROW}", 1, 0),
        (GENERIC.replace("FACTOR", "arith.constant 0.25"), 1, 0),
    ],
)
def test_what_is_harmless_still_passes(op, constant, reductions):
    module = after(program(op, constant), PartitionPass())
    assert min(sum(collectives_in(module).values()), 1) == reductions


@pytest.mark.parametrize("op", ["arith.subf %whole, %row", "arith.addf %whole, %negated"])
def test_a_selection_keeps_its_zero_under_a_minus(op):
    text = program(f"{op} : {ROW}").replace("  %0 =", f"  %negated = arith.negf %row : {ROW}\n%0 =")
    inputs = [rows(0, 0), np.full(2, -0.0, np.float32)]
    (result,) = simulate(after(text, PartitionPass()), "main", inputs).results
    assert np.signbit(result).all()


def sliced(element, ending="[[]]"):
    whole, row = f"tensor<64x8x{element}>", f"tensor<2x8x{element}>"
    return f"""
mesh.mesh @m(shape = 2x3)
func.func @main(%a: {whole}) -> {row} {{
  %rows = mesh.shard %a to <@m, [[1, 0]]> : {whole}
  %row = tensor.extract_slice %rows[21, 0] [2, 8] [1, 1] : {whole} to {row}
  %0 = mesh.shard %row to <@m, {ending}> annotate_for_users : {row}
  return %0 : {row}
}}"""


@pytest.mark.parametrize("ending", ["[[]]", "[[], [0]]"])
@pytest.mark.parametrize(
    "element", ["f64", "f32", "bf16", "f16", "f8E4M3FN", "f8E5M2FNUZ", "f8E8M0FNU", "complex<f32>"]
)
def test_a_selection_keeps_every_bit(element, ending):
    from mesh_dialect.dialects.elements import dtype_of
    from mesh_dialect.ir.types import element_of

    module = after(sliced(element, ending), PartitionPass())
    dtype = dtype_of(element_of(list(module.ops)[-1].args[0]))
    data = np.random.default_rng(0).integers(0, 256, (64, 8, dtype.itemsize), np.uint8)
    data[21, :4] = 0
    data[21, 0, -1], data[21, 1, 0], data[21, 2] = 0x80, 1, 0xFF  # -0, a subnormal, a NaN.
    (result,) = simulate(module, "main", [data.view(dtype)[..., 0]]).results
    assert result.tobytes() == data[21:23].tobytes()


def test_copied_data_stays_out_of_a_float_sum():
    text = f"""
mesh.mesh @m(shape = 4)
func.func @main(%a: {ROW}, %b: {ROW}) -> tensor<1xf32> {{
  %sum = mesh.shard %a to <@m, [[]], partial = sum[0]> : {ROW}
  %data = mesh.shard %b to <@m, [[]]> : {ROW}
  %both = tensor.concat dim(0) %sum, %data : ({ROW}, {ROW}) -> tensor<4xf32>
  %last = tensor.extract_slice %both[3] [1] [1] : tensor<4xf32> to tensor<1xf32>
  %0 = mesh.shard %last to <@m, [[]]> annotate_for_users : tensor<1xf32>
  return %0 : tensor<1xf32>
}}"""
    for fast_math, stays_partial in ((False, False), (True, True)):
        ops = after(text, PropagationPass(fast_math=fast_math)).walk()
        (joined,) = (op.results[0] for op in ops if op.name == "tensor.concat")
        assert bool(joined.first_use.operation.placement.sharding.partial) == stays_partial


def test_a_selection_cannot_leave_a_function():
    with pytest.raises(MeshError, match="cannot be partial in `selection`"):
        after(sliced("f32", "[[]], partial = selection[0]"), PartitionPass())
