"""Ops that partitioning reads as others: packs, `tensor.gather`, `index` and tosa's control flow."""

import numpy as np
import pytest
from judges import GENERIC, mlir_opt
from mlir_runner import run_on_mlir
from partitioning import after, checked, collectives_in
from quantized_programs import full_range_inputs, split
from support import DATA

from mesh_dialect import MeshError, PartitionPass, print_module, read_module, simulate
from mesh_dialect.dialects.index import BINARY
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.passes.mesh_to_shard import MeshToShardPass

TEXT = (DATA / "kernels/expanded.mlir").read_text()
FUNCTIONS = {part.split("@")[1].split("(")[0]: part for part in TEXT.split("\n\n")}
# MLIR has no pass that lowers these two.
LOWER_PACKS = """
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op) {
    %p = transform.structured.match ops{["linalg.pack"]} in %root : (!transform.any_op) -> !transform.op<"linalg.pack">
    transform.structured.lower_pack %p : (!transform.op<"linalg.pack">)
      -> (!transform.op<"tensor.pad">, !transform.op<"tensor.expand_shape">, !transform.op<"linalg.transpose">)
    %u = transform.structured.match ops{["linalg.unpack"]} in %root : (!transform.any_op) -> !transform.op<"linalg.unpack">
    transform.structured.lower_unpack %u : (!transform.op<"linalg.unpack">)
      -> (!transform.op<"tensor.empty">, !transform.op<"linalg.transpose">, !transform.op<"tensor.collapse_shape">, !transform.op<"tensor.extract_slice">)
    transform.yield
  }
}"""


@pytest.mark.slow
def test_they_split_by_rows_and_agree_with_mlir():
    functions = functions_of(read_module(TEXT))
    calls = [
        (each, full_range_inputs(each, seed)) for each in functions.values() for seed in (0, 2)
    ]
    flags = "--transform-interpreter", "--test-transform-dialect-erase-schedule"
    expected = run_on_mlir(mlir_opt(22, TEXT + LOWER_PACKS, *flags), calls)
    for (function, inputs), (theirs,) in zip(calls, expected, strict=True):
        name = function.sym_name.data
        text = split(FUNCTIONS[name], 3, "[[0]]")
        assert not collectives_in(after(text, PartitionPass())), name
        np.testing.assert_array_equal(checked(text, name, inputs).results[0], theirs, name)


def test_they_print_as_mlir_reads_them():
    expected = mlir_opt(22, TEXT)
    for text in (TEXT, expected, mlir_opt(22, TEXT, GENERIC)):
        assert mlir_opt(22, print_module(read_module(text))) == expected


def test_llvm_19_has_other_spellings():
    new = "\n".join(FUNCTIONS[name] for name in ("pack", "unpack"))
    old = mlir_opt(19, new.replace("linalg.", "tensor."))
    assert mlir_opt(19, print_module(read_module(old))) == old
    assert mlir_opt(22, print_module(after(old, MeshToShardPass()))) == mlir_opt(22, new)
    branch = read_module("""func.func @f(%c: tensor<i1>, %x: tensor<i8>, %y: tensor<i8>) -> tensor<i8> {
      %r = tosa.cond_if %c -> (tensor<i8>) { tosa.yield %x : tensor<i8> } else { tosa.yield %y : tensor<i8> }
      return %r : tensor<i8>
    }""")
    assert [simulate(branch, "f", [c, 1, 2]).results[0] for c in (True, False)] == [1, 2]


@pytest.mark.parametrize("tile", ["4", "%four"])
def test_packs_of_unknown_sizes(tile):
    packed = "tensor<?x?x4xf32>" if tile == "4" else "tensor<?x?x?xf32>"
    sizes = "%rows, %tiles" if tile == "4" else "%rows, %tiles, %four"
    module = read_module(f"""
      func.func @f(%x: tensor<?x?xf32>, %four: index) -> ({packed}, tensor<?x?xf32>) {{
        %zero = index.constant 0
        %one = index.constant 1
        %nine = arith.constant 9.0 : f32
        %rows = tensor.dim %x, %zero : tensor<?x?xf32>
        %columns = tensor.dim %x, %one : tensor<?x?xf32>
        %tiles = index.ceildivu %columns, %four
        %e = tensor.empty({sizes}) : {packed}
        %p = linalg.pack %x padding_value(%nine : f32) inner_dims_pos = [1] inner_tiles = [{tile}] into %e : tensor<?x?xf32> -> {packed}
        %u = linalg.unpack %p inner_dims_pos = [1] inner_tiles = [{tile}] into %x : {packed} -> tensor<?x?xf32>
        return %p, %u : {packed}, tensor<?x?xf32>
      }}""")
    x = np.arange(18, dtype=np.float32).reshape(3, 6)
    tiles, restored = simulate(module, "f", [x, 4]).results
    expected = np.pad(x, [(0, 0), (0, 2)], constant_values=9).reshape(3, 2, 4)
    np.testing.assert_array_equal(tiles, expected)
    np.testing.assert_array_equal(restored, x)


@pytest.mark.parametrize("result", ["tensor<6x5xf32>", "tensor<6x1x5x1xf32>"])
@pytest.mark.parametrize(
    ("axes", "result_axes", "sent"), [("[[]]", "[[0]]", set()), ("[[0]]", "[[]]", {"all_reduce"})]
)
def test_gather_agrees_with_numpy(result, axes, result_axes, sent):
    """MLIR cannot lower it."""
    text = f"""func.func @main(%x: tensor<40x5x3xf32>, %i: tensor<6x2xi32>) -> {result} {{
      %r = tensor.gather %x[%i] gather_dims([0, 2]) unique : (tensor<40x5x3xf32>, tensor<6x2xi32>) -> {result}
      return %r : {result}
    }}"""
    assert mlir_opt(22, print_module(read_module(text))) == mlir_opt(22, text)
    rng = np.random.default_rng(0)
    table = rng.normal(size=(40, 5, 3)).astype(np.float32)
    indices = rng.integers(0, [40, 3], (6, 2)).astype(np.int32)
    text = split(text, 4, axes, result_axes)
    assert collectives_in(after(text, PartitionPass())).keys() == sent
    (ours,) = checked(text, inputs=[table, indices]).results
    np.testing.assert_array_equal(ours.reshape(6, 5), table[indices[:, 0], :, indices[:, 1]])


def test_index_ops_agree_with_mlir():
    lines = [f"index.{name} %a, %b" for name in BINARY]
    lines += ["index.sizeof", "index.constant -7"]
    lines += [f"index.{name} %byte : i8 to index" for name in ("casts", "castu")]
    lines += [f"index.castu %{test} : i1 to index" for test in ("signed", "unsigned", "true")]
    type_ = f"tensor<{len(lines)}xindex>"
    body = "\n".join(f"%{i} = {line}" for i, line in enumerate(lines))
    text = f"""func.func @f(%x: tensor<2xi64>) -> {type_} {{
      %first = index.constant 0
      %second = index.constant 1
      %p = tensor.extract %x[%first] : tensor<2xi64>
      %q = tensor.extract %x[%second] : tensor<2xi64>
      %a = index.casts %p : i64 to index
      %b = index.castu %q : i64 to index
      %byte = index.casts %a : index to i8
      %signed = index.cmp slt(%a, %b)
      %unsigned = index.cmp ult(%a, %b)
      %true = index.bool.constant true
      {body}
      %r = tensor.from_elements {", ".join(f"%{i}" for i in range(len(lines)))} : {type_}
      return %r : {type_}
    }}"""
    module = read_module(mlir_opt(22, text, GENERIC))
    assert mlir_opt(19, print_module(read_module(text))) == mlir_opt(19, print_module(module))
    calls = [
        (functions_of(module)["f"], [np.array(pair)]) for pair in ([-203, 5], [200, 7], [3, 9])
    ]
    for (_, inputs), expected in zip(calls, run_on_mlir(text, calls), strict=True):
        np.testing.assert_array_equal(simulate(module, "f", inputs).results, expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" padding_value(%p : i32)", "", "tiles of 3 need a padding_value"),
        ("inner_tiles = [5]", "inner_tiles = [2]", "the packed tensor must have shape"),
        ("inner_dims_pos = [2, 0]", "inner_dims_pos = [2, 2]", "a tile for each"),
        ("yield %j, %b : tensor<i32>,", "yield %b :", "the yielded values must be"),
    ],
)
def test_invalid_ops_are_refused(old, new, message):
    with pytest.raises(MeshError, match=rf":\d+:\d+: error: invalid .*{message}"):
        read_module(TEXT.replace(old, new))
