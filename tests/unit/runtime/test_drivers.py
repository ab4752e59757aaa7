import numpy as np
import pytest
from drivers import TWO_STAGES, two_stages_case
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_dialect import MeshError, PartitionedFunction, read_module, simulate
from mesh_dialect.analysis.calls import find_function
from mesh_dialect.analysis.counters import evaluate
from mesh_dialect.analysis.schedule import Call, unroll

TEXT = TWO_STAGES.read_text()


def test_a_driver_gives_numpys_values():
    inputs, expected = two_stages_case()
    run = simulate(read_module(TEXT), "main", inputs)
    for result, wanted in zip(run.results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5)
    # Three times 3 or 2 rows of 4, then a part of the 5x3 result; and the all_reduce's 60 bytes.
    assert run.bytes_by_device == {0: 144 + 24, 1: 96 + 36, 2: 60 + 24, 3: 60 + 36}


def test_a_transfer_is_awaited_where_it_is_first_read():
    steps = unroll(find_function(read_module(TEXT), "main")).steps
    names = [s.callee.sym_name.data if isinstance(s, Call) else type(s).__name__ for s in steps]
    assert " ".join(names) == (
        "start first Send first Send Receive second first Send Receive second Receive second "
        "finish Send Receive"
    )


def test_a_device_is_given_only_its_own_stage():
    function, (inputs, _) = PartitionedFunction(read_module(TEXT), "main"), two_stages_case()
    assert [tile.size for tile in function.cut(inputs, 1)] == [54, 24, 0, 1]
    assert [tile.size for tile in function.cut(inputs, 2)] == [0, 0, 6, 1]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"4x3 <@b,', '"4x3 <@a,', r":5\d:\d+: .* operand 1 is on @a, but is needed on @b"),
        ("from <@b, [[]]>", "from <@a, [[]]>", "the operand is on @b, but is needed on @a"),
        ("return %y, %back", "return %y, %y", "result 1 is on @b, but is needed on @a"),
        ("%sum on @b", "%sum on @a", "the task @finish runs on @b, but this mesh.all_reduce"),
        ("attributes {mesh.task = @a}", "", "a driver calls only tasks, and @first is none"),
        ("mesh.task = @a", "mesh.task = 1", "it must name a mesh"),
        ("mesh.task = @a", "mesh.task = @c", "unknown mesh @c"),
        ("mesh.interface", "other", "needs one block, and a `mesh.interface`"),
        ('"6x4 <@a, [[]]>"', '""', "must place each of its tensors"),
        ("step %c1", "step %c0", "must be positive"),
        ("arith.addi %c3, %c1", "arith.divsi %c3, %c0", "division by zero"),
        ("  %back =", "%e = math.exp %y : tensor<5x3xf32> %back =", "move it into a task"),
        ("  %back =", "%e = math.exp %scale : f32 %back =", "computed at run time"),
    ],
)
def test_a_malformed_driver_is_refused(old, new, message):
    assert old in TEXT
    with pytest.raises(MeshError, match=message):
        simulate(read_module(TEXT.replace(old, new)), "main")


_OPS = "addi subi muli divsi divui remsi remui floordivsi ceildivsi minsi maxui andi ori xori"
_TESTS = [f"cmpi {predicate}," for predicate in ("eq", "ne", "slt", "sge", "ult", "ugt")]


@given(st.sampled_from(_OPS.split() + _TESTS), st.integers(-127, 127), st.integers(-128, 127))
@settings(max_examples=100)
def test_counters_are_computed_as_the_kernels_do(name, left, right):
    right, type_ = right or 1, "i1" if name in _TESTS else "i8"
    module = read_module(f"""func.func @f(%a: i8, %b: i8) -> {type_} {{
      %r = arith.{name} %a, %b : i8
      return %r : {type_}
    }}""")
    op = find_function(module, "f").body.block.first_op
    assert evaluate(op, [left, right]) == simulate(module, "f", [left, right]).results[0]
