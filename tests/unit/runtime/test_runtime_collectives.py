"""Each collective against NumPy, on arrays whose first two dimensions are the mesh's axes."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from mesh_dialect import MeshError, MeshWarning, simulate
from mesh_dialect.cost.links import bytes_sent
from mesh_dialect.dialects.reader import read_module

X = np.random.default_rng(0).integers(1, 9, (2, 3, 6, 12)).astype(np.float32)
T = "tensor<6x12xf32>"


def run(body, result=T, argument=T, meshes="mesh.mesh @m(shape = 2x3)", inputs=None):
    text = f"""{meshes}
        func.func @f(%x: {argument}) -> {result} {{
          %zero = arith.constant 0 : index
          %one = arith.constant 1 : index
          {body}
          return %r : {result}
        }}"""
    inputs = X.reshape(6, 6, 12) if inputs is None else inputs
    return simulate(read_module(text), "f", [inputs], per_device=True)


def only_at(a, b, value):
    return value if a == b else np.full_like(value, np.nan)


def column_major(k):
    return X[k % 2, k // 2]


CASES = {
    "all_gather [1] gather_axis = 0": lambda a, b: np.vstack(X[a]),
    "all_gather [1, 0] gather_axis = 1": lambda a, b: np.hstack(
        [column_major(k) for k in range(6)]
    ),
    "all_gather [] gather_axis = 1": lambda a, b: X[a, b],
    "all_slice [1, 0] slice_axis = 1": lambda a, b: np.hsplit(X[a, b], 6)[2 * b + a],
    "all_to_all [1] split_axis = 1 concat_axis = 0": lambda a, b: np.vstack(
        X[a, :, :, 4 * b : 4 * b + 4]
    ),
    "all_to_all [0] split_axis = 0 concat_axis = 0": lambda a, b: np.vstack(
        X[:, b, 3 * a : 3 * a + 3]
    ),
    "all_reduce [0]": lambda a, b: X[:, b].sum(0),
    "all_reduce [1] reduction = <product>": lambda a, b: X[a].prod(0),
    "all_reduce [0, 1] reduction = <average>": lambda a, b: X.mean((0, 1)),
    "reduce_scatter [1] reduction = <max> scatter_axis = 0": lambda a, b: X[a].max(0)[
        2 * b : 2 * b + 2
    ],
    "reduce_scatter [1, 0] scatter_axis = 1": lambda a, b: np.hsplit(X.sum((0, 1)), 6)[2 * b + a],
    "broadcast [1, 0] root = [2, %zero]": lambda a, b: X[0, 2],
    "gather [0] gather_axis = 1 root = [1]": lambda a, b: only_at(a, 1, np.hstack(X[:, b])),
    "scatter [1] scatter_axis = 1 root = [2]": lambda a, b: np.hsplit(X[a, 2], 3)[b],
    "reduce [1] reduction = <min> root = [0]": lambda a, b: only_at(b, 0, X[a].min(0)),
    "shift [0, 1] shift_axis = 1 offset = -4 rotate": lambda a, b: X[a, (b + 4) % 3],
    "shift [1] shift_axis = 1 offset = 1": lambda a, b: only_at(b > 0, True, X[a, b - 1]),
    "collective_permute [0, 1] target_axes = [1, 0]": lambda a, b: X[divmod(2 * b + a, 3)],
    "collective_permute [1] pairs = [[0, 2], [2, 1]]": lambda a, b: only_at(
        b > 0, True, X[a, (b + 1) % 3]
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_collective_agrees_with_numpy_and_the_cost_model(case):
    expected = np.array([CASES[case](a, b) for a in range(2) for b in range(3)])
    name, rest = case.split(" ", 1)
    result = "tensor<{}x{}xf32>".format(*expected.shape[1:])
    signature = (
        f"({T}{', index' * ('%' in rest)}) -> {result}" if "root" in rest else f"{T} -> {result}"
    )
    signature = T if name == "collective_permute" else signature
    simulated = run(f"%r = mesh.{name} %x on @m mesh_axes = {rest} : {signature}", result)
    np.testing.assert_array_equal(simulated.results[0], expected)
    axes = rest[: rest.index("]")]
    group = (2 if "0" in axes else 1) * (3 if "1" in axes else 1)
    assert simulated.bytes_sent == bytes_sent(name, 6 * 12 * 4, group)
    assert simulated.collectives == (name != "all_slice")
    assert simulated.largest_buffer == max(6 * 12 * 4, expected[0].nbytes)


@pytest.mark.parametrize(
    ("element", "kind", "pieces", "expected"),
    [
        ("f32", "max", [1, np.nan, 3], np.nan),
        ("bf16", "min", [1, 2, np.nan], np.nan),
        ("f16", "average", [60000, 60000, 60000], 60000),
        ("i8", "max", [-1, 5, -128], 5),
        ("ui8", "max", [255, 5, 128], 255),
        ("i8", "sum", [100, 100, 1], -55),
        ("i32", "average", [-4, -2, -1], -2),
        ("i1", "sum", [True, True, False], True),
        ("i1", "max", [False, True, False], True),
        ("i1", "min", [True, True, False], False),
        ("i1", "product", [True, True, False], False),
        ("i1", "bitwise_xor", [True, True, False], False),
        ("i16", "bitwise_and", [7, 14, -2], 6),
        ("i64", "bitwise_or", [1, 4, 5], 5),
    ],
)
def test_reduction_kinds(element, kind, pieces, expected):
    t = f"tensor<{element}>"
    body = f"%r = mesh.all_reduce %x on @m mesh_axes = [0] reduction = <{kind}> : {t} -> {t}"
    (result,) = run(body, t, t, "mesh.mesh @m(shape = 3)", pieces).results
    np.testing.assert_array_equal(result.astype(float), [expected] * 3)


def test_a_reduction_converts_first_and_fractions_of_bytes_are_kept():
    body = "%r = mesh.all_reduce %x on @m mesh_axes = [0] : tensor<bf16> -> tensor<f32>"
    pieces = np.array([256, 1, 0.5], ml_dtypes.bfloat16)
    simulated = run(body, "tensor<f32>", "tensor<bf16>", "mesh.mesh @m(shape = 3)", pieces)
    assert simulated.results[0].tolist() == [257.5] * 3
    assert simulated.bytes_sent == Fraction(8, 3)


def test_meshes_over_the_same_devices_meet_by_global_id():
    meshes = """
        mesh.mesh @m(shape = 2x3) {device_ids = array<i64: 9, 7, 5, 4, 6, 8>}
        mesh.mesh @sorted(shape = 6) {device_ids = array<i64: 4, 5, 6, 7, 8, 9>}"""
    body = f"""
        %s = mesh.all_reduce %x on @m mesh_axes = [0] : {T} -> {T}
        %r = mesh.all_slice %s on @sorted mesh_axes = [0] slice_axis = 0
            : {T} -> tensor<1x12xf32>"""
    simulated = run(body, "tensor<1x12xf32>", meshes=meshes)
    assert simulated.devices == (9, 7, 5, 4, 6, 8)
    rows = [X[:, k % 3].sum(0)[None, device - 4] for k, device in enumerate(simulated.devices)]
    np.testing.assert_array_equal(simulated.results[0], rows)
    (groups,) = simulated.replica_groups
    assert (groups.local, groups.devices) == ([[0, 3], [1, 4], [2, 5]], [[9, 4], [7, 6], [5, 8]])
    with pytest.raises(MeshError, match="@m and @sorted, which lie on different devices"):
        run(body, "tensor<1x12xf32>", meshes=meshes.replace("8, 9>", "8, 0>"))


def branches(first, others):
    return f"""
        %a = mesh.process_multi_index on @m axes = [0] : index
        %first = arith.cmpi eq, %a, %zero : index
        %r = scf.if %first -> {T} {{
          %y = {first}
          scf.yield %y : {T}
        }} else {{
          %y = {others}
          scf.yield %y : {T}
        }}"""


SEND = f"mesh.send %x on @m mesh_axes = [0] destination = [0] : ({T}) -> {T}"
RECV = f"mesh.recv %x on @m mesh_axes = [0] source = [1] : ({T}) -> {T}"
SUM = f"mesh.all_reduce %x on @m mesh_axes = [0] : {T} -> {T}"
NEGATE = f"arith.negf %x : {T}"


@pytest.mark.parametrize("receive", [RECV, RECV.replace(" source = [1]", "")])
def test_send_returns_its_operand_and_recv_what_was_sent(receive):
    np.testing.assert_array_equal(run(branches(receive, SEND)).results[0], [*X[1], *X[1]])


def test_devices_in_different_branches_meet_at_equal_collectives():
    np.testing.assert_array_equal(run(branches(SUM, SUM)).results[0], [*X.sum(0)] * 2)


def test_collectives_count_once_per_trip():
    simulated = run(f"""
        %five = arith.constant 5 : index
        %r = scf.for %i = %zero to %five step %one iter_args(%v = %x) -> {T} {{
          %w = {SUM.replace("%x", "%v")}
          scf.yield %w : {T}
        }}""")
    assert (simulated.collectives, simulated.bytes_sent) == (5, 5 * 6 * 12 * 4)
    np.testing.assert_array_equal(simulated.results[0], [*X.sum(0) * 16] * 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            branches(SUM, NEGATE),
            "deadlock: device 0 waits at mesh.all_reduce, but device 3 has returned",
        ),
        (branches(RECV, NEGATE), "deadlock: device 0 waits at mesh.recv, but nothing is sent"),
        (branches(SUM, SUM.replace("[0]", "[0] reduction = <max>")), "in line 9 instead"),
        (f"%r = {SUM.replace('[0]', '[0] reduction = <generic>')}", "names no operation"),
        (f"%r = {SUM.replace('[0]', '[0] reduction = <bitwise_or>')}", "not defined on float32"),
        (
            f"""%b = mesh.process_multi_index on @m axes = [1] : index
            %r = mesh.broadcast %x on @m mesh_axes = [1] root = [%b] : ({T}, index) -> {T}""",
            "name different roots",
        ),
        (
            f"""%b = mesh.process_multi_index on @m axes = [1] : index
            %r = mesh.broadcast %x on @m mesh_axes = [0] root = [%b] : ({T}, index) -> {T}""",
            "coordinate 2 is out of range for mesh axis 0 of size 2",
        ),
    ],
)
def test_devices_that_do_not_meet_are_an_error(body, message):
    with pytest.raises(MeshError, match=message):
        run(body)


def test_a_message_that_nobody_receives_is_a_warning():
    with pytest.warns(MeshWarning, match="device 0 never receives what device 3 sends"):
        run(branches(NEGATE, SEND))
