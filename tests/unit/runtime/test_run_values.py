"""Signed zeros, complex numbers and narrow types, on their way into and out of a run."""

import io
from itertools import permutations

import ml_dtypes
import numpy as np
import pytest
from partitioning import after, checked, resharding, tensor

from mesh_dialect import MeshError, PartitionPass, Reduction, check, read_module, simulate
from mesh_dialect.passes.mesh_to_shard import MeshToShardPass
from mesh_dialect.runtime.npz import encode_results, read_arguments
from mesh_dialect.runtime.reductions import combined, random_pieces
from mesh_dialect.runtime.tolerance import differs


def identity(element, size=2):
    t = tensor([size], element)
    return read_module(f"func.func @f(%x: {t}) -> {t} {{ return %x : {t} }}")


def all_reduced(kind, element, pieces, result=None):
    source, target = (tensor([len(pieces[0])], e) for e in (element, result or element))
    module = read_module(f"""mesh.mesh @m(shape = {len(pieces)})
        func.func @f(%x: {source}) -> {target} {{
          %r = mesh.all_reduce %x on @m mesh_axes = [0] reduction = <{kind}> : {source} -> {target}
          return %r : {target}
        }}""")
    return simulate(module, "f", [pieces], per_device=True).results[0][0]


@pytest.mark.parametrize("element", ["f8E4M3FN", "bf16", "f16", "f32", "f64"])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("max", "[0.0, 0.0, -0.0, 0.0, nan, nan]"),
        ("min", "[-0.0, -0.0, -0.0, 0.0, nan, nan]"),
        ("sum", "[0.0, 0.0, -0.0, 0.0, nan, nan]"),
    ],
)
def test_reductions_order_zeros_and_keep_nan(kind, expected, element):
    pieces = [[0.0, -0.0, -0.0, 0.0, np.nan, 1], [-0.0, 0.0, -0.0, 0.0, 1, np.nan]]
    assert str(all_reduced(kind, element, pieces).astype(float).tolist()) == expected


@pytest.mark.parametrize("kind", ["sum", "average", "max", "min", "product"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32, np.float64])
def test_the_pieces_of_a_zero_keep_its_sign(kind, dtype):
    value = np.array([0.0, -0.0] * 20, dtype)
    for pieces in permutations(random_pieces(Reduction(kind), value, 3, np.random.default_rng(0))):
        assert combined(Reduction(kind), pieces).tobytes() == value.tobytes()


@pytest.mark.parametrize("kind", ["sum", "average", "max", "min", "product"])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128, ml_dtypes.int4, ml_dtypes.uint2])
def test_complex_and_sub_byte_pieces_recombine(kind, dtype):
    rng = np.random.default_rng(0)
    value = rng.normal(size=(99, 2)).view(complex) if "complex" in str(dtype) else np.arange(99)
    value = value.astype(dtype)
    pieces = random_pieces(Reduction(kind), value, 4, rng)
    assert (pieces[0] != pieces[1]).any()
    np.testing.assert_array_equal(combined(Reduction(kind), list(pieces)), value)


def test_complex_pieces_are_widened_before_they_are_added():
    wide = all_reduced("sum", "complex<f32>", [[1j], [2**-30 * 1j]], "complex<f64>")
    assert wide.tolist() == [1j + 2**-30 * 1j]


def test_sub_byte_sums_wrap():
    assert all_reduced("sum", "i4", [[7, -8], [3, -1]]).tolist() == [-6, 7]
    assert all_reduced("sum", "ui2", [[3], [3], [3]]).tolist() == [1]
    assert all_reduced("max", "i2", [[-2, 1], [-1, 0]]).tolist() == [-1, 1]


@pytest.mark.parametrize("element", ["complex<f32>", "complex<f64>", "i4", "ui2"])
def test_arguments_are_generated_tiled_and_padded(element):
    (result,) = checked(resharding([4], "[[0]]", "[[]]", [7, 5], element)).results
    assert len(np.unique(result.imag if "complex" in element else result.astype(int))) >= 4


def test_both_parts_of_a_complex_number_are_compared():
    nan, inf = np.nan, np.inf
    pairs = [(1 + 1j, 1 + 1.00001j), (1 + 1j, 1 + 1.01j), (1 + 1j, 1.01 + 1j), (1, 1 + 1e-6j)]
    pairs += [(complex(nan, 1), complex(nan, 1)), (complex(nan, 1), complex(1, nan))]
    pairs += [(complex(inf, 1), complex(inf, 2))]
    expected, actual = np.array(pairs, np.complex64).T
    with np.errstate(all="ignore"):
        assert differs(actual, expected, 5e-5).tolist() == [0, 1, 1, 0, 0, 1, 1]


def selection(element, width, kind, mask):
    """Row 2 of 3 on two devices. The mask should keep device 1's first row and nothing else."""
    one, two, three = (tensor([rows], element) for rows in (1, 2, 3))
    bits = tensor([1], f"i{width}")
    combine, neutral = ("add", 0) if kind == "sum" else ("maximum", -(2 ** (width - 1)))
    original = f"""func.func @f(%x: {three}) -> {one} {{
        %r = stablehlo.slice %x [2:3] : ({three}) -> {one}
        return %r : {one} }}"""
    partitioned = f"""mesh.mesh @m(shape = 2)
      func.func @f(%x: {two}) -> {one} attributes {{mesh.interface = {{version = 1,
          meshes = [@m], arguments = ["3 <@m, [[0]]>"], results = ["1 <@m, [[]]>"]}}}} {{
        %row = stablehlo.slice %x [0:1] : ({two}) -> {one}
        %padding = stablehlo.slice %x [1:2] : ({two}) -> {one}
        %a = stablehlo.bitcast_convert %row : ({one}) -> {bits}
        %b = stablehlo.bitcast_convert %padding : ({one}) -> {bits}
        %both = stablehlo.{combine} %a, %b : {bits}
        %neutral = stablehlo.constant dense<{neutral}> : {bits}
        %me = mesh.process_linear_index on @m : index
        %owner = arith.index_cast %me : index to i1
        %kept = arith.select %owner, {mask}, %neutral : {bits}
        %sum = mesh.all_reduce %kept on @m mesh_axes = [0] reduction = <{kind}> : {bits} -> {bits}
        %r = stablehlo.bitcast_convert %sum : ({bits}) -> {one}
        return %r : {one} }}"""
    return read_module(original), read_module(partitioned)


@pytest.mark.slow
@pytest.mark.parametrize(
    "types",
    [("f8E4M3FN", 8), ("f8E5M2FNUZ", 8), ("f4E2M1FN", 4), ("bf16", 16), ("f64", 64)],
)
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_padding_that_reaches_a_selection_carried_as_integers_fails(types, kind):
    for seed in range(5):
        inputs = [np.random.default_rng(seed).uniform(-2, 2, 3)]
        assert check(*selection(*types, kind, "%a"), "f", inputs).notes == []
        with pytest.raises(MeshError, match="differs from the original"):
            check(*selection(*types, kind, "%both"), "f", inputs)


def through_npz(array):
    file = io.BytesIO()
    np.savez(file, array)
    file.seek(0)
    return np.load(file)["arr_0"]


@pytest.mark.parametrize("element", ["f16", "bf16", "f32", "f8E4M3FN", "complex<f32>"])
def test_bf16_from_a_file_keeps_its_values(element):
    given = through_npz(np.array([1, -2.5], ml_dtypes.bfloat16))
    assert simulate(identity(element), "f", [given]).results[0].tolist() == [1, -2.5]


@pytest.mark.parametrize(
    ("element", "given"),
    [
        ("f32", np.zeros(2, "V4")),
        ("i16", np.zeros(2, "V2")),
        ("i8", np.zeros(2, "V1")),
        ("f16", np.zeros(2, "V1")),
        ("f64", [1j, 2]),
        ("i4", [1.0, 2.0]),
        ("i4", [1, 8]),
        ("ui8", np.array([1, -1], ml_dtypes.int4)),
    ],
)
def test_an_array_that_would_lose_its_values_is_refused(element, given):
    with pytest.raises(MeshError, match=r"expected elements of|does not fit"):
        simulate(identity(element), "f", [given])


def test_results_are_written_in_types_that_numpy_reads():
    results = [np.array([-8, 7], ml_dtypes.int4), np.array([1.5], ml_dtypes.bfloat16), np.array(1j)]
    written = np.load(
        io.BytesIO(encode_results(results, [f"r{n}" for n in range(len(results))]))
    ).values()
    assert [(a.dtype.name, a.tolist()) for a in written] == [
        ("int8", [-8, 7]),
        ("float32", [1.5]),
        ("complex128", 1j),
    ]


@pytest.mark.parametrize("size", [9000, 2**19 + 9000])
@pytest.mark.parametrize("damage", ["value", "shape"])
def test_a_damaged_file_is_refused_whether_it_is_mapped_or_not(size, damage, tmp_path):
    np.savez(path := tmp_path / "in.npz", arg0=np.ones(size, np.float32))
    assert read_arguments(str(path), 1)[0].sum() == size
    data = path.read_bytes()
    old, new = (
        (b"\x80\x3f", b"\x81\x3f") if damage == "value" else (b"%d," % size, b"%d," % (size - 1))
    )
    at = data.index(old, 200 * (damage == "value"))
    path.write_bytes(data[:at] + new + data[at + len(new) :])
    with pytest.raises(MeshError, match="Bad CRC" if damage == "value" else "does not match"):
        read_arguments(str(path), 1)


SHARD = """shard.grid @m(shape = 2)
func.func @main(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %rows = shard.sharding @m split_axes = [[0]] : !shard.sharding
  %columns = shard.sharding @m split_axes = [[], [0]] : !shard.sharding
  %0 = shard.shard %x to %rows : tensor<4x6xf32>
  %1 = shard.shard %0 to %columns annotate_for_users : tensor<4x6xf32>
  return %1 : tensor<4x6xf32>
}"""
SHARDY = """sdy.mesh @m = <["x"=2]>
func.func @main(%x: tensor<4x6xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}, {}]>}) -> tensor<4x6xf32> {
  %0 = sdy.sharding_constraint %x <@m, [{}, {"x"}]> : tensor<4x6xf32>
  return %0 : tensor<4x6xf32>
}"""


@pytest.mark.parametrize("text", [SHARD, SHARDY], ids=["shard", "shardy"])
def test_python_runs_the_other_dialects_as_the_tool_does(text):
    original, x = read_module(text), np.arange(24).reshape(4, 6)
    before = str(original)
    assert (simulate(original, "main", [x]).results[0] == x).all()
    for passes in ([PartitionPass()], [PartitionPass(portable=True), MeshToShardPass()]):
        assert check(original, after(text, *passes), "main").bytes_sent == 24
    assert str(original) == before


def test_the_tests_own_check_accepts_no_excuse():
    text = """mesh.mesh @m(shape = 2)
    func.func @main() -> tensor<8xi32> {
      %0 = tensor.empty() : tensor<8xi32>
      %1 = mesh.shard %0 to <@m, [[0]]> : tensor<8xi32>
      return %1 : tensor<8xi32>
    }"""
    assert checked(text, notes="are undefined").notes
    with pytest.raises(AssertionError, match="are undefined"):
        checked(text)
