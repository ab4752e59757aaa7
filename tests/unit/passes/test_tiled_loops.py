"""Loops from MLIR's tiling: the values of MLIR's runner, and the bytes of the untiled program."""

import re
import sys
from random import Random

import numpy as np
import pytest
from mlir_runner import run_on_mlir
from mlir_tiling import BUFFERIZE, fuse, match, mlir_opt, step, tile, transformed
from partitioning import after, checked, staged
from support import peer_tool, run_tool

from mesh_dialect import MeshError, PartitionPass, check, print_module, read_module, simulate
from mesh_dialect.dialects.properties import constant_number
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.passes.buffers import read_tiles_as_tensors
from mesh_dialect.passes.registry import PASSES

ID2 = "affine_map<(i, j) -> (i, j)>"
LAYER = f"""
func.func @main(%x: tensor<12x7xf32>, %w: tensor<7x10xf32>, %b: tensor<10xf32>) -> tensor<12x10xf32> {{
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<12x10xf32>
  %f = linalg.fill ins(%zero : f32) outs(%e : tensor<12x10xf32>) -> tensor<12x10xf32>
  %p = linalg.matmul ins(%x, %w : tensor<12x7xf32>, tensor<7x10xf32>)
      outs(%f : tensor<12x10xf32>) -> tensor<12x10xf32>
  %r = linalg.generic {{indexing_maps = [{ID2}, affine_map<(i, j) -> (j)>, {ID2}],
      iterator_types = ["parallel", "parallel"]}}
      ins(%p, %b : tensor<12x10xf32>, tensor<10xf32>) outs(%e : tensor<12x10xf32>) {{
    ^bb0(%v: f32, %bias: f32, %out: f32):
      %i = linalg.index 0 : index
      %j = linalg.index 1 : index
      %is_below = arith.cmpi ugt, %i, %j : index
      %sum = arith.addf %v, %bias : f32
      %masked = arith.select %is_below, %sum, %v : f32
      linalg.yield %masked : f32
  }} -> tensor<12x10xf32>
  return %r : tensor<12x10xf32>
}}"""
CONVOLUTION = """
func.func @main(%x: tensor<1x18x3xf32>, %w: tensor<3x3x5xf32>, %o: tensor<1x8x5xf32>) -> tensor<1x8x5xf32> {
  %e = tensor.empty() : tensor<1x18x3xf32>
  %n = linalg.negf ins(%x : tensor<1x18x3xf32>) outs(%e : tensor<1x18x3xf32>) -> tensor<1x18x3xf32>
  %r = linalg.conv_1d_nwc_wcf {strides = dense<2> : tensor<1xi64>, dilations = dense<1> : tensor<1xi64>}
      ins(%n, %w : tensor<1x18x3xf32>, tensor<3x3x5xf32>) outs(%o : tensor<1x8x5xf32>) -> tensor<1x8x5xf32>
  return %r : tensor<1x8x5xf32>
}"""
PADDED = CONVOLUTION.replace("%x: tensor<1x18", "%x: tensor<1x16").replace(
    "%n = linalg.negf ins(%x : tensor<1x18x3xf32>) outs(%e : tensor<1x18x3xf32>) ->",
    """%one = arith.constant 1.0 : f32
    %n = tensor.pad %x low[0, 1, 0] high[0, 1, 0] {
    ^bb0(%i: index, %j: index, %k: index):
      tensor.yield %one : f32
    } : tensor<1x16x3xf32> to""",
)
SUM = f"""
func.func @main(%x: tensor<12x7xf32>, %o: tensor<12xf32>) -> tensor<12xf32> {{
  %r = linalg.generic {{indexing_maps = [{ID2}, affine_map<(i, j) -> (i)>],
      iterator_types = ["parallel", "reduction"]}} ins(%x : tensor<12x7xf32>) outs(%o : tensor<12xf32>) {{
    ^bb0(%v: f32, %total: f32):
      %square = arith.mulf %v, %v : f32
      %new = arith.addf %square, %total : f32
      linalg.yield %new : f32
  }} -> tensor<12xf32>
  return %r : tensor<12xf32>
}}"""
HANDLES = "".join(
    match(f"%{name}", f'ops{{["linalg.{name}"]}}')
    for name in ("fill", "matmul", "generic", "negf", "conv_1d_nwc_wcf")
)
FUSED = fuse("%matmul", "%t#1", "%m") + fuse("%fill", "%m#1", "%f")
PEEL = """%loop = transform.cast %t#1 : !transform.any_op to !transform.op<"scf.for">
%p:2 = transform.loop.peel %loop : (!transform.op<"scf.for">) -> (!transform.any_op, !transform.any_op)
"""
CASES = {
    "for": (LAYER, tile("for", "%matmul", [5, 4, 3], options="interchange = [2, 0, 1]")),
    "forall": (LAYER, tile("forall", "%generic", [5, 4])),
    "idle threads": (LAYER, tile("threads", "%generic", [5, 6])),
    "unit tiles": (LAYER, tile("for", "%generic", [1, 1])),
    "two levels": (
        LAYER,
        tile("for", "%matmul", [5, 0, 4]) + tile("for", "%t#0", [2, 3, 3], "%u"),
    ),
    "fused": (LAYER, tile("forall", "%generic", [5, 4]) + FUSED),
    "fused, then the reduction": (
        LAYER,
        tile("forall", "%generic", [5, 4]) + FUSED + tile("for", "%m#0", [0, 0, 2], "%u"),
    ),
    "halos": (
        CONVOLUTION,
        tile("forall", "%conv_1d_nwc_wcf", [0, 3, 2]) + fuse("%negf", "%t#1", "%n"),
    ),
    "fused padding": (
        PADDED,
        match("%pad", 'ops{["tensor.pad"]}')
        + tile("forall", "%conv_1d_nwc_wcf", [0, 3, 2])
        + fuse("%pad", "%t#1", "%n"),
    ),
    "windows": (CONVOLUTION, tile("for", "%conv_1d_nwc_wcf", [0, 3, 0, 2, 2])),
    "lanes": (SUM, step("tile_reduction_using_for %generic by tile_sizes = [0, 3]", 4)),
    "a lane for each thread": (
        SUM,
        step("tile_reduction_using_forall %generic by num_threads = [0, 3] tile_sizes = []", 4),
    ),
}


def annotated(text, split):
    """`split` is the sharding of the first argument."""
    header = re.search(r"func.func @main\((%\w+): (\w+<.*?>).*\{\n", text)
    name, type_ = header.groups()
    body = re.sub(rf"{name}\b", "%split", text[header.end() :])
    annotation = f"%split = mesh.shard {name} to <@m, {split}> : {type_}\n"
    return f"{text[: header.start()]}mesh.mesh @m(shape = 3)\n{header[0]}{annotation}{body}"


def inputs_for(text):
    rng = np.random.default_rng(0)
    arguments = functions_of(read_module(text))["main"].args
    return [rng.integers(-4, 5, value.type.get_shape()).astype(np.float32) for value in arguments]


def assert_like_plain(plain, tiled, splits=("[[0]]", "[[], [0]]")):
    inputs = inputs_for(plain)
    for split in splits:
        wanted = checked(annotated(plain, split), inputs=inputs)
        text = annotated(tiled, split)
        local = after(text, PartitionPass())
        assert not re.search("mesh.(tiling|has_tiling|was_parallel)", print_module(local))
        read_tiles_as_tensors(local)
        assert "scf.for" not in print_module(local)
        run = checked(text, inputs=inputs)
        assert run.bytes_sent == wanted.bytes_sent
        np.testing.assert_array_equal(run.results[0], wanted.results[0])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("flags", [(), ("--canonicalize", "--cse")])
def test_a_tiled_program_sends_what_the_plain_one_sends(case, flags):
    plain, script = CASES[case]
    assert_like_plain(plain, transformed(plain, HANDLES + script, *flags))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["for", "forall", "two levels", "fused, then the reduction"])
def test_tiled_loops_on_buffers(case):
    plain, script = CASES[case]
    tiled = transformed(
        plain, HANDLES + script, "--canonicalize", BUFFERIZE, "--cse", "--canonicalize"
    )
    assert "memref.subview" in tiled
    assert_like_plain(plain, tiled, ["[[0]]"])


def steps_in(module):
    """The upper bound, if it is a constant, and the step of each `scf.for`."""
    loops = (op for op in module.walk() if op.name == "scf.for")
    return [(constant_number(loop.ub), constant_number(loop.step)) for loop in loops]


@pytest.mark.parametrize("partition", [lambda text: after(text, PartitionPass()), staged])
def test_each_device_keeps_the_loops_with_its_own_trips(partition):
    script = tile("for", "%matmul", [2, 5, 3], options="interchange = [2, 0, 1]")
    tiled = transformed(LAYER, HANDLES + script + tile("for", "%t#0", [0, 0, 2], "%u"))
    local = partition(annotated(tiled, "[[0]]"))
    assert steps_in(local) == [(7, 3), (4, 2), (10, 5), (None, 2)]


@pytest.mark.slow
def test_the_kept_loops_change_no_figure_and_compile(tmp_path):
    plain, script = CASES["fused, then the reduction"]
    reports = []
    for text in (plain, transformed(plain, HANDLES + script)):
        local = print_module(after(annotated(text, "[[], [0]]"), PartitionPass()))
        report = run_tool("mesh-report", "-", "--machine", "cpu", stdin=local).stdout
        reports.append(re.findall(r"(?:sent|memory|FLOPs|time) +(\S+ \w+)", report))
    assert reports[0] == reports[1] != []
    assert "scf.forall" in local
    assert "stablehlo.while" not in print_module(
        after(local, PASSES["convert-mesh-to-stablehlo"]()())
    )
    peer_tool("mlir-runner-22")
    flags = "--convert-mesh-to-mpi", "--emit-object", "-o", tmp_path / "local.o"
    done = run_tool("mesh-opt", "-", *flags, stdin=local)
    assert done.returncode == 0, done.stderr


def test_a_loop_may_fill_an_annotated_buffer_on_a_gpu():
    tile = "memref<2x3xf32, strided<[3, 1], offset: ?>, #gpu.address_space<global>>"
    whole = "memref<12x3xf32, #gpu.address_space<global>>"
    text = f"""mesh.mesh @m(shape = 3)
    func.func @main(%out: {whole}, %x: {whole}) {{
      %rows = mesh.shard %out to <@m, [[0]]> : {whole}
      scf.forall (%i) = (0) to (12) step (2) {{
        %from = memref.subview %x[%i, 0] [2, 3] [1, 1] : {whole} to {tile}
        %to = memref.subview %rows[%i, 0] [2, 3] [1, 1] : {whole} to {tile}
        linalg.negf ins(%from : {tile}) outs(%to : {tile})
      }} {{mapping = [#gpu.block<x>]}}
      return
    }}"""
    assert checked(text).bytes_sent == 0
    assert "= (0) to (4) step (2)" in print_module(after(text, PartitionPass()))


@pytest.mark.slow
def test_xdsl_opt_reads_uneven_tiles_with_its_own_classes():
    plain, script = CASES["fused"]
    text = annotated(transformed(plain, HANDLES + script), "[[0]]")
    done = run_tool("xdsl-opt", "-p", "mesh-partition", stdin=text)
    assert done.stderr == "" and "scf.forall" in done.stdout
    assert check(read_module(text), read_module(done.stdout), "main").bytes_sent == 0


def test_a_peeled_loop_is_an_op_on_the_part_that_it_covers():
    tiled = transformed(LAYER, HANDLES + tile("for", "%matmul", [0, 4, 0]) + PEEL, "--canonicalize")
    assert_like_plain(LAYER, tiled, ["[[0]]"])


def loop(body, header="scf.for %i = %c0 to %c8 step %c2 iter_args(%o = %x) -> (tensor<8x3xf32>)"):
    return f"""
func.func @main(%x: tensor<8x3xf32>) -> tensor<8x3xf32> {{
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c6 = arith.constant 6 : index
  %c8 = arith.constant 8 : index
  %r = {header} {{
    {body}
  }}
  return %r : tensor<8x3xf32>
}}"""


def rows(read="%x[%i, 0]", other="%o[%i, 0]", write="%o[%i, 0]", end="scf.yield"):
    return f"""%a = tensor.extract_slice {read} [2, 3] [1, 1] : tensor<8x3xf32> to tensor<2x3xf32>
    %b = tensor.extract_slice {other} [2, 3] [1, 1] : tensor<8x3xf32> to tensor<2x3xf32>
    %s = arith.addf %a, %b : tensor<2x3xf32>
    %n = tensor.insert_slice %s into {write} [2, 3] [1, 1] : tensor<2x3xf32> into tensor<8x3xf32>
    {end} %n : tensor<8x3xf32>"""


AFFINE = "affine.for %i = {} step 2 iter_args(%o = %x) -> (tensor<8x3xf32>)"
BACKWARDS = "%j = arith.subi %c6, %i : index\n"
PREVIOUS = "%j = affine.max affine_map<(i) -> (i - 2, 0)>(%i)\n"
HALVED = "%j = affine.apply affine_map<(i) -> (i floordiv 2)>(%i)\n"
NEAR_MISSES = {
    "reads what an earlier trip wrote": loop(PREVIOUS + rows(other="%o[%j, 0]")),
    "reverses the tiles": loop(BACKWARDS + rows(read="%x[%j, 0]")),
    "writes elsewhere": loop(BACKWARDS + rows(other="%x[%i, 0]", write="%o[%j, 0]")),
    "overlaps": loop(HALVED + rows("%x[%j, 0]", "%o[%j, 0]", "%o[%j, 0]")),
    "repeats one tile": loop(rows("%x[0, 0]", "%o[0, 0]", "%o[0, 0]")),
    "adds one tile to all": loop(rows(read="%x[0, 0]")),
    "pads inner tiles": loop(
        rows().replace(
            "%s = arith.addf %a,",
            """%row = tensor.extract_slice %a[0, 0] [1, 3] [1, 1] : tensor<2x3xf32> to tensor<1x3xf32>
            %padded = tensor.pad %row low[0, 0] high[1, 0] {
            ^bb0(%k: index, %l: index):
              %one = arith.constant 1.0 : f32
              tensor.yield %one : f32
            } : tensor<1x3xf32> to tensor<2x3xf32>
            %s = arith.addf %padded,""",
        )
    ),
    "leaves gaps": loop(rows()).replace("step %c2", "step %c6"),
    "has no trips": loop(rows()).replace("to %c8", "to %c0"),
}
BY_HAND = {
    "affine": loop(rows(end="affine.yield"), AFFINE.format("0 to 8")),
    "affine bounds": loop(
        rows(end="affine.yield"),
        AFFINE.format("max affine_map<(n) -> (n, -1)>(%c0) to min affine_map<(n) -> (n, 9)>(%c8)"),
    ),
}


@pytest.mark.parametrize("case", BY_HAND)
def test_affine_loops(case):
    assert checked(annotated(BY_HAND[case], "[[0]]")).bytes_sent == 0


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_loop_that_is_no_tiling_stays_a_loop(case):
    text = annotated(NEAR_MISSES[case], "[[], [0]]")
    assert checked(text).bytes_sent == 0
    if case != "has no trips":
        assert "scf.for" in print_module(after(text, PartitionPass()))


def test_a_loop_that_avoids_a_huge_tensor_stays_a_loop():
    text = """
func.func @main(%x: tensor<32768x2xf32>, %y: tensor<2x32768xf32>, %o: tensor<32768xf32>) -> tensor<32768xf32> {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<32768x32768xf32>
  %f = linalg.fill ins(%zero : f32) outs(%e : tensor<32768x32768xf32>) -> tensor<32768x32768xf32>
  %p = linalg.matmul ins(%x, %y : tensor<32768x2xf32>, tensor<2x32768xf32>)
      outs(%f : tensor<32768x32768xf32>) -> tensor<32768x32768xf32>
  %r = linalg.reduce {arith.maximumf} ins(%p : tensor<32768x32768xf32>) outs(%o : tensor<32768xf32>)
      dimensions = [1]
  return %r : tensor<32768xf32>
}"""
    script = HANDLES + match("%reduce", 'ops{["linalg.reduce"]}') + tile("for", "%reduce", [64])
    tiled = annotated(transformed(text, script + FUSED, "--canonicalize"), "[[]]")
    module = after(tiled, PartitionPass(), tolerated="repeated")
    (product,) = (op for op in module.walk() if op.name == "linalg.matmul")
    assert product.parent_op().name == "scf.for"


@pytest.mark.slow
def test_the_simulator_runs_loops_as_mlir_does():
    tiled = [transformed(plain, HANDLES + script) for plain, script in CASES.values()]
    texts = [*tiled, *BY_HAND.values(), *NEAR_MISSES.values()]
    modules = [read_module(text.replace("@main", f"@f{n}")) for n, text in enumerate(texts)]
    functions = [functions_of(module)[f"f{n}"] for n, module in enumerate(modules)]
    calls = list(zip(functions, map(inputs_for, texts), strict=True))
    judged = run_on_mlir(mlir_opt("\n".join(map(print_module, functions)), "--lower-affine"), calls)
    for number, (module, (_, inputs)) in enumerate(zip(modules, calls, strict=True)):
        np.testing.assert_array_equal(
            simulate(module, f"f{number}", inputs).results, judged[number]
        )


@pytest.mark.slow
def test_mlir_runs_the_kept_loops_to_the_plain_values():
    calls = []
    for number, (plain, script) in enumerate(CASES.values()):
        text = annotated(transformed(plain, HANDLES + script), "[[]]").replace(
            "@main", f"@f{number}"
        )
        function = functions_of(after(text, PartitionPass()))[f"f{number}"]
        assert "mesh.own_trips" in print_module(function)
        function.attributes.clear()
        calls.append((function, inputs_for(plain)))
    judged = run_on_mlir("\n".join(print_module(function) for function, _ in calls), calls)
    for (plain, _), (_, inputs), results in zip(CASES.values(), calls, judged, strict=True):
        np.testing.assert_array_equal(results, simulate(read_module(plain), "main", inputs).results)


@pytest.mark.slow
def test_forall_reads_and_prints_in_both_forms():
    text = transformed(LAYER, HANDLES + CASES["idle threads"][1])
    stepped = text.replace("in (5, 6)", "= (0, 0) to (5, 6) step (1, 2)")
    for each in (text, stepped):
        generic = mlir_opt(each, "--mlir-print-op-generic")
        for form in (each, generic):
            assert mlir_opt(print_module(read_module(form))) == mlir_opt(each)


PARALLEL_SUMS = """
func.func @main(%x: tensor<6x4xf32>) -> tensor<2xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %start = arith.constant 1.0 : f32
  %r:2 = scf.parallel (%i, %j) = (%c1, %c0) to (%c4, %c4) step (%c2, %c1) init (%start, %start) -> (f32, f32) {
    %v = tensor.extract %x[%i, %j] : tensor<6x4xf32>
    scf.reduce(%v, %v : f32, f32) {
    ^bb0(%a: f32, %b: f32):
      %sum = arith.addf %a, %b : f32
      scf.reduce.return %sum : f32
    }, {
    ^bb0(%a: f32, %b: f32):
      %least = arith.minimumf %a, %b : f32
      scf.reduce.return %least : f32
    }
  }
  scf.parallel (%i) = (%c0) to (%c4) step (%c1) {} {note}
  %both = tensor.from_elements %r#0, %r#1 : tensor<2xf32>
  return %both : tensor<2xf32>
}"""


def test_parallel_reads_both_forms_and_prints_what_mlir_reads():
    for form in (PARALLEL_SUMS, mlir_opt(PARALLEL_SUMS, "--mlir-print-op-generic")):
        printed = print_module(read_module(form))
        assert mlir_opt(printed) == mlir_opt(PARALLEL_SUMS)
        assert print_module(read_module(printed)) == printed


def test_parallel_reduces_over_its_trips():
    (x,) = inputs_for(PARALLEL_SUMS)
    run = checked(annotated(PARALLEL_SUMS, "[[0]]"), inputs=[x])
    np.testing.assert_array_equal(run.results[0], [1 + x[1:4:2].sum(), min(1, x[1:4:2].min())])


def test_a_parallel_loop_over_tiles_sends_what_the_plain_op_sends():
    plain, script = CASES["forall"]
    flags = "--canonicalize", BUFFERIZE, "--cse", "--canonicalize", "--scf-forall-to-parallel"
    tiled = transformed(plain, HANDLES + script, *flags)
    assert "scf.parallel" in tiled
    assert_like_plain(plain, tiled, ["[[0]]"])


def test_a_parallel_loop_over_the_elements_of_a_buffer_stays():
    text = """func.func @main(%x: tensor<6xf32>, %b: memref<4xindex>) -> tensor<6xf32> {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      scf.parallel (%i) = (%c0) to (%c4) step (%c1) { memref.store %i, %b[%i] : memref<4xindex> }
      return %x : tensor<6xf32>
    }"""
    assert "scf.parallel" in print_module(after(annotated(text, "[[0]]"), PartitionPass()))


def test_forall_inserts_only_into_its_own_outputs():
    text = transformed(LAYER, HANDLES + CASES["forall"][1])
    with pytest.raises(MeshError, match="only insert into its shared_outs"):
        read_module(re.sub(r"(parallel_insert_slice %\w+ into) %\w+", r"\1 %0", text))


def check_random_tiling(seed):
    """Up to three levels, with or without fusion."""
    random = Random(seed)
    script = HANDLES
    handle, loops = "%matmul", 3
    if random.random() < 0.5:
        script += tile(random.choice(["forall", "threads"]), "%generic", [random.randint(1, 4), 3])
        script += FUSED
        handle = "%m#0"
    for level in range(random.randint(1, 2)):
        kind = random.choice(["for", "forall"])
        sizes = [random.choice([0, 1, 2, 3, 5, 20]) for _ in range(loops)]
        sizes[2] *= kind == "for"
        if any(sizes):
            script += tile(kind, handle, sizes, f"%level{level}")
            handle = f"%level{level}#0"
    flags = random.choice([(), ("--canonicalize",), ("--cse", "--loop-invariant-code-motion")])
    assert_like_plain(
        LAYER, transformed(LAYER, script, *flags), [random.choice(["[[0]]", "[[], [0]]"])]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_tilings(seed):
    check_random_tiling(seed)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        check_random_tiling(seed)
