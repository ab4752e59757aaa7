"""Functions on buffers, held against NumPy and against MLIR's own compiler."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlir_runner import run_on_mlir
from mlir_tiling import mlir_opt
from partitioning import after, checked, collectives_in, staged
from support import peer_tool, run_tool

from mesh_dialect import (
    AnnotatePass,
    AutoshardPass,
    MeshError,
    MeshWarning,
    PartitionPass,
    check,
    print_module,
    read_module,
    simulate,
)
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.passes.mesh_to_shard import MeshToShardPass
from mesh_dialect.passes.mesh_to_stablehlo import MeshToStableHLOPass
from mesh_dialect.passes.shard_to_mesh import ShardToMeshPass

M = "memref<7x4xf32>"
T = "tensor<7x4xf32>"


def program(body, arguments="", results=""):
    """`%a` is split by rows, unevenly, and `%b` is left to the solver."""
    return f"""
mesh.mesh @m(shape = 2)
memref.global "private" constant @pair : memref<2xf32> = dense<[2.0, 5.0]>
func.func private @double(%x: {M}, %y: {M}) {{
  linalg.add ins(%x, %x : {M}, {M}) outs(%y : {M})
  return
}}
func.func @main(%arg: {M}, %b: {M}{arguments}) {results} {{
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %a = mesh.shard %arg to <@m, [[0]]> : {M}
  {body}
  {"" if "return" in body else "return"}
}}"""


def swapping(trips):
    return f"""
  %r:2 = scf.for %i = %c0 to {trips} step %c1 iter_args(%x = %a, %y = %b) -> ({M}, {M}) {{
    linalg.add ins(%x, %y : {M}, {M}) outs(%y : {M})
    scf.yield %y, %x : {M}, {M}
  }}
  linalg.negf ins(%r#0 : {M}) outs(%r#0 : {M})"""


def swapped(a, b, trips):
    x, y = a, b
    for _ in range(trips):
        y += x
        x, y = y, x
    x *= -1
    return a, b


COLUMNS = "memref<7x2xf32, strided<[4, 1]>>"
OTHERS = "memref<7x2xf32, strided<[4, 1], offset: 2>>"
CASES = {
    "linalg": (f"linalg.mul ins(%a, %b : {M}, {M}) outs(%b : {M})", lambda a, b: (a, a * b)),
    "tensors": (
        f"""%t = bufferization.to_tensor %a restrict : {M} to {T}
        %e = bufferization.alloc_tensor() : {T}
        %n = linalg.negf ins(%t : {T}) outs(%e : {T}) -> {T}
        bufferization.materialize_in_destination %n in writable %b : ({T}, {M}) -> ()""",
        lambda a, b: (a, -a),
    ),
    "exchange": (
        f"""%t = memref.alloc() : {M}
        memref.copy %a, %t : {M} to {M}
        memref.copy %b, %a : {M} to {M}
        memref.copy %t, %b : {M} to {M}
        memref.dealloc %t : {M}""",
        lambda a, b: (b, a),
    ),
    "copies": (
        f"""%t = bufferization.clone %a : {M} to {M}
        %s = memref.alloca() : {M}
        %aligned = memref.assume_alignment %b, 4 : {M}
        linalg.negf ins(%aligned : {M}) outs(%s : {M})
        memref.copy %s, %a : {M} to {M}
        memref.copy %t, %aligned : {M} to {M}""",
        lambda a, b: (-b, a),
    ),
    "elements": (
        f"""%pair = memref.get_global @pair : memref<2xf32>
        %columns = memref.dim %a, %c1 : {M}
        %zero = affine.apply affine_map<(n) -> (n - 4)>(%columns)
        %cell = memref.alloca() : memref<2xf32>
        %five = memref.load %pair[%c1] : memref<2xf32>
        %two = affine.load %pair[0] : memref<2xf32>
        affine.store %two, %cell[%c0 + 1] : memref<2xf32>
        memref.store %five, %cell[%zero] : memref<2xf32>
        %x = memref.load %cell[%c0] : memref<2xf32>
        %y = memref.load %cell[%c1] : memref<2xf32>
        linalg.fill ins(%x : f32) outs(%b : {M})
        linalg.mul ins(%a, %b : {M}, {M}) outs(%b : {M})
        linalg.fill ins(%y : f32) outs(%a : {M})""",
        lambda a, b: (0 * a + 2, 5 * a),
    ),
    "subviews": (
        f"""%l = memref.subview %a[0, 0] [7, 2] [1, 1] : {M} to {COLUMNS}
        %r = memref.subview %a[0, 2] [7, 2] [1, 1] : {M} to {OTHERS}
        linalg.negf ins(%l : {COLUMNS}) outs(%r : {OTHERS})
        memref.copy %a, %b : {M} to {M}""",
        lambda a, b: (np.hstack([a[:, :2], -a[:, :2]]),) * 2,
    ),
    "reshapes": (
        f"""%e = memref.expand_shape %b [[0], [1, 2]] output_shape [7, 2, 2]
            : {M} into memref<7x2x2xf32>
        %c = memref.collapse_shape %e [[0], [1, 2]] : memref<7x2x2xf32> into {M}
        linalg.sub ins(%a, %c : {M}, {M}) outs(%c : {M})""",
        lambda a, b: (a, a - b),
    ),
    "calls": (
        f"""func.call @double(%a, %a) : ({M}, {M}) -> ()
        func.call @double(%a, %b) : ({M}, {M}) -> ()""",
        lambda a, b: (2 * a, 4 * a),
    ),
    "branches": (
        f"""scf.for %i = %c0 to %c3 step %c1 {{
          %is_second = arith.cmpi eq, %i, %c1 : index
          scf.if %is_second {{ linalg.add ins(%a, %b : {M}, {M}) outs(%b : {M}) }}
          %either = arith.select %is_second, %a, %b : {M}
          linalg.negf ins(%either : {M}) outs(%either : {M})
        }}""",
        lambda a, b: (-a, b - a),
    ),
    "swaps": (swapping("%c3"), lambda a, b: swapped(a, b, 3)),
    "materialized in a tensor": (
        f"""%t = bufferization.to_tensor %a restrict : {M} to {T}
        %d = bufferization.to_tensor %b restrict writable : {M} to {T}
        %s = arith.addf %t, %t : {T}
        %r = bufferization.materialize_in_destination %s in %d : ({T}, {T}) -> {T}
        bufferization.materialize_in_destination %r in writable %a : ({T}, {M}) -> ()""",
        lambda a, b: [a + a, a + a],
    ),
    "materialized in slices": (
        f"""%t = bufferization.to_tensor %a restrict : {M} to {T}
        %d = bufferization.to_tensor %b restrict writable : {M} to {T}
        %s = tensor.extract_slice %t[0, 0] [7, 1] [1, 1] : {T} to tensor<7xf32>
        %half = tensor.extract_slice %d[0, 2] [7, 2] [1, 1] : {T} to tensor<7x2xf32>
        %last = tensor.extract_slice %half[0, 1] [7, 1] [1, 1] : tensor<7x2xf32> to tensor<7xf32>
        %r = bufferization.materialize_in_destination %s in %last : (tensor<7xf32>, tensor<7xf32>) -> tensor<7xf32>
        %to = memref.subview %a[0, 1] [7, 1] [1, 1] : {M} to memref<7xf32, strided<[4], offset: 1>>
        bufferization.materialize_in_destination %r in writable %to : (tensor<7xf32>, memref<7xf32, strided<[4], offset: 1>>) -> ()""",
        lambda a, b: [a[:, [0, 0, 2, 3]], np.hstack([b[:, :3], a[:, :1]])],
    ),
    "the buffer of its own tensor": (
        f"""%t = bufferization.to_tensor %b restrict writable : {M} to {T}
        %u = bufferization.to_buffer %t : {T} to {M}
        linalg.sub ins(%a, %u : {M}, {M}) outs(%u : {M})""",
        lambda a, b: [a, a - b],
    ),
}


def inputs():
    return list(np.random.default_rng(0).integers(-9, 9, (2, 7, 4)).astype(np.float32))


def contents_after(run, arrays):
    """A run gives only the buffers that were written, and all of these programs write `%b`."""
    return [*arrays[: 2 - len(run.results)], *run.results]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_buffers_become_tiles_and_send_nothing(case):
    body, expected = CASES[case]
    text = program(body)
    run = checked(text, inputs=inputs())
    assert run.bytes_sent == 0
    np.testing.assert_array_equal(contents_after(run, inputs()), expected(*inputs()))
    for module in (after(text, PartitionPass()), staged(text)):
        signature = functions_of(module)["main"].function_type
        assert str(signature) == "(memref<4x4xf32>, memref<4x4xf32>) -> ()"


def on_mlir(texts):
    """What MLIR's compiler leaves in the buffers of each @main, from one run."""
    wrappers = []
    for number, text in enumerate(texts):
        text = text.replace("@main", f"@main{number}").replace("@double", f"@double{number}")
        text = text.replace("@pair", f"@pair{number}")
        wrappers.append(f"""{text}
func.func @judge{number}(%x: {T}, %y: {T}) -> ({T}, {T}) {{
  %a = memref.alloc() : {M}
  %b = memref.alloc() : {M}
  bufferization.materialize_in_destination %x in writable %a : ({T}, {M}) -> ()
  bufferization.materialize_in_destination %y in writable %b : ({T}, {M}) -> ()
  func.call @main{number}(%a, %b) : ({M}, {M}) -> ()
  %0 = bufferization.to_tensor %a restrict : {M} to {T}
  %1 = bufferization.to_tensor %b restrict : {M} to {T}
  return %0, %1 : {T}, {T}
}}""")
    text = "\n".join(wrappers)
    functions = functions_of(read_module(text))
    return run_on_mlir(text, [(functions[f"judge{n}"], inputs()) for n in range(len(texts))])


@pytest.mark.slow
def test_mlir_agrees_on_the_original_and_on_what_we_write():
    originals, written = [], []
    for body, _ in CASES.values():
        text = program(body)
        plain = text.replace("mesh.mesh @m(shape = 2)", "")
        annotation = f"mesh.shard %arg to <@m, [[0]]> : {M}"
        originals.append(plain.replace(annotation, f"memref.cast %arg : {M} to {M}"))
        module = after(text.replace("shape = 2", "shape = 1"), PartitionPass())
        main = functions_of(module)["main"]
        main.attributes.clear()
        written.append(print_module(main))
    expected = [function(*inputs()) for _, function in CASES.values()]
    np.testing.assert_array_equal(on_mlir(originals + written), expected * 2)


@pytest.mark.parametrize("trips", [-1, 0, 1, 2, 5])
def test_swapped_buffers_end_where_the_trips_leave_them(trips):
    run = checked(program(swapping("%n"), ", %n: index"), inputs=[*inputs(), np.array(trips)])
    assert run.bytes_sent == 0
    np.testing.assert_array_equal(run.results, swapped(*inputs(), trips))


@pytest.mark.parametrize("kind", ["", "annotate_for_users"])
def test_a_loop_may_yield_the_buffers_that_it_annotates(kind):
    annotation = f"%z = mesh.shard %x to <@m, [[0]]> {kind} : {M}\n linalg.add ins(%z"
    body = swapping("%c3").replace("linalg.add ins(%x", annotation).replace("%y, %x :", "%y, %z :")
    run = checked(program(body), inputs=inputs())
    assert run.bytes_sent == 0
    np.testing.assert_array_equal(run.results, swapped(*inputs(), 3))


def test_the_buffer_of_a_slice_of_a_writable_tensor_must_be_read_only():
    body = f"""%t = bufferization.to_tensor %b restrict writable : {M} to {T}
    %s = tensor.extract_slice %t[0, 0] [2, 4] [1, 1] : {T} to tensor<2x4xf32>
    %u = bufferization.to_buffer %s : tensor<2x4xf32> to memref<2x4xf32>"""
    with pytest.raises(MeshError, match="mark it `read_only`"):
        after(program(body), PartitionPass())
    after(program(body.replace("%s :", "%s read_only :")), PartitionPass())


def test_returned_buffers_are_tiles():
    body = f"""%new = memref.alloc() : {M}
      linalg.add ins(%a, %b : {M}, {M}) outs(%new : {M})
      return %new, %a : {M}, {M}"""
    text = program(body, results=f"-> ({M}, {M})")
    a, b = inputs()
    np.testing.assert_array_equal(checked(text, inputs=[a, b]).results, [a + b, a])
    main = functions_of(after(text, PartitionPass()))["main"]
    assert main.get_return_op().operands[1] is main.args[0]


def test_the_strides_of_a_tile_are_left_open():
    strided = "memref<7x4xf32, strided<[8, 1], offset: 3>, 1>"
    text = program(CASES["tensors"][0]).replace(M, strided)
    assert checked(text).bytes_sent == 0
    main = functions_of(after(text, PartitionPass()))["main"]
    assert str(main.args[0].type).startswith("memref<4x4xf32, strided<[?, 1], offset: ?>, 1")


@pytest.mark.parametrize(
    "body",
    [
        f"""%l = memref.subview %a[0, 0] [7, 2] [1, 1] : {M} to {COLUMNS}
        %r = memref.subview %a[0, 1] [7, 2] [1, 1] : {M} to {OTHERS.replace(": 2", ": 1")}
        linalg.negf ins(%l : {COLUMNS}) outs(%r : {OTHERS.replace(": 2", ": 1")})""",
        f"""%s = memref.subview %a[0, 0] [4, 4] [1, 1] : {M} to memref<4x4xf32>
        linalg.transpose ins(%s : memref<4x4xf32>) outs(%s : memref<4x4xf32>) permutation = [1, 0]""",
        f"""linalg.map ins(%b : {M}) outs(%a : {M}) (%x: f32, %y: f32) {{
          %first = memref.load %a[%c0, %c0] : {M}
          linalg.yield %first : f32
        }}""",
        swapping("%c3").replace("%y = %b", "%y = %arg"),
        swapping("%c3").replace("ins(%x,", "ins(%a,"),
        f"""%p = memref.extract_aligned_pointer_as_index %arg : {M} -> index""",
    ],
)
def test_possible_aliases_are_refused(body):
    with pytest.raises(MeshError, match=r"overlap|alias|another name"):
        after(program(body), PartitionPass())


def test_a_buffer_that_escapes_stays_whole_with_a_warning():
    body = f"""%p = memref.extract_aligned_pointer_as_index %b : {M} -> index
      linalg.negf ins(%b : {M}) outs(%b : {M})"""
    with pytest.raises(MeshWarning, match=r"whole buffer of this linalg.negf.*extract_aligned"):
        after(program(body), PartitionPass())
    main = functions_of(after(program(body), PartitionPass(), tolerated="whole buffer"))["main"]
    assert str(main.function_type) == f"(memref<4x4xf32>, {M}) -> ()"


MATMUL = """
func.func @main(%a: memref<512x512xf32>, %b: memref<512x512xf32>, %c: memref<512x512xf32>) {
  linalg.matmul ins(%a, %b : memref<512x512xf32>, memref<512x512xf32>) outs(%c : memref<512x512xf32>)
  return
}"""


@pytest.mark.slow
def test_autoshard_and_its_plan_shard_buffers(tmp_path):
    plan = str(tmp_path / "plan.toml")
    chosen = AutoshardPass(machine="cpu", devices=4, write_plan=plan, quiet=True)
    signatures = set()
    for annotating in (chosen, AnnotatePass(plan)):
        annotated = after(MATMUL, annotating)
        assert "(%a: memref<512x512xf32>" in print_module(annotated)
        module = after(print_module(annotated), PartitionPass(machine="cpu"))
        assert not collectives_in(module)
        check(read_module(MATMUL), module, "main")
        signatures.add(str(functions_of(module)["main"].function_type))
    (signature,) = signatures
    assert "tensor" not in signature and not signature.endswith("memref<512x512xf32>) -> ()")


def test_upstreams_collectives_on_buffers():
    text = """
shard.grid @g(shape = 2)
func.func @main(%a: memref<4xf32>) -> memref<4xf32> {
  %h = shard.update_halo %a on @g split_axes = [[0]] halo_sizes = [1, 1] : memref<4xf32>
  %sum = shard.all_reduce %h on @g grid_axes = [0] : memref<4xf32> -> memref<4xf32>
  return %sum : memref<4xf32>
}"""
    tiles = np.arange(8, dtype=np.float32).reshape(2, 4)
    total, updated = simulate(
        after(text, ShardToMeshPass()), "main", [tiles], per_device=True
    ).results
    assert updated.tolist() == [[0, 1, 2, 5], [2, 5, 6, 7]]
    assert total.tolist() == [[2, 6, 8, 12]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["sim", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mpi", "llvm"))]
)
def test_a_written_buffer_is_an_output_of_its_own_name(tmp_path, backend):
    peers = {"sim": (), "mpi": ("mpiexec",), "llvm": ("mpiexec", "mlir-opt-22")}[backend]
    for peer in peers:
        peer_tool(peer)
    a, b = inputs()
    np.savez(tmp_path / "in.npz", arg0=a, arg1=b)
    flags = ["--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--backend", backend]
    done = run_tool("mesh-run", "-", "--check", *flags, stdin=program(CASES["linalg"][0]))
    assert done.returncode == 0, done.stderr
    outputs = np.load(tmp_path / "out.npz")
    assert list(outputs) == ["arg1"]
    np.testing.assert_array_equal(outputs["arg1"], a * b)


@pytest.mark.slow
def test_exporters_and_the_report_take_buffers():
    text = program(CASES["linalg"][0])
    upstream = print_module(after(text, MeshToShardPass()))
    assert "shard.shard" in mlir_opt(upstream)
    assert checked(upstream).bytes_sent == 0
    tiles = print_module(after(text, PartitionPass()))
    exported = functions_of(after(tiles, MeshToStableHLOPass()))["main"]
    assert str(exported.function_type) == "(tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>"
    reports = [run_tool("mesh-report", "-", stdin=each).stdout for each in (text, tiles)]
    assert len({re.search(r"Peak memory +\d+", report)[0] for report in reports}) == 1


def test_buffers_on_several_meshes_come_back_as_results():
    text = program(
        f"""%far = mesh.shard %b to <@n, [[0]]> : {M}
        linalg.add ins(%a, %far : {M}, {M}) outs(%far : {M})"""
    ).replace("(shape = 2)", "(shape = 2)\nmesh.mesh @n(shape = 2) {device_ids = array<i64: 2, 3>}")
    module = after(text, PartitionPass(), tolerated="it takes tensors")
    a, b = inputs()
    np.testing.assert_array_equal(check(read_module(text), module, "main", [a, b]).results, [a + b])


NAMES = st.sampled_from(["%a", "%b", "%t", "%either"])
WINDOWS = st.tuples(NAMES, st.integers(0, 4))
STEPS = st.tuples(WINDOWS, WINDOWS, st.sampled_from(["", "loop", "branch"]))


@pytest.mark.slow
@settings(max_examples=25, derandomize=True)
@given(st.lists(STEPS, min_size=1, max_size=4), st.booleans())
def test_random_updates_of_views_are_right_or_refused(steps, is_first):
    """Each step adds three rows of one buffer to three of another, which may be the same."""
    a, b = inputs()
    arrays = {"%a": a, "%b": b, "%t": a.copy(), "%either": a if is_first else b}
    lines = [
        f"%t = memref.alloc() : {M}",
        f"memref.copy %a, %t : {M} to {M}",
        f"%either = arith.select %is_first, %a, %b : {M}",
        f"linalg.negf ins(%a : {M}) outs(%a : {M})",
        f"linalg.negf ins(%b : {M}) outs(%b : {M})",
    ]
    a *= -1
    b *= -1
    may_overlap = False
    for number, (source, target, around) in enumerate(steps):
        types = []
        for role, (name, row) in (("s", source), ("t", target)):
            types.append(f"memref<3x4xf32, strided<[4, 1], offset: {4 * row}>>")
            view = f"memref.subview {name}[{row}, 0] [3, 4] [1, 1] : {M} to {types[-1]}"
            lines.append(f"%{role}{number} = {view}")
        operands = f"ins(%s{number}, %t{number} : {', '.join(types)}) outs(%t{number} : {types[1]})"
        header = {"loop": "scf.for %i = %c0 to %c3 step %c1", "branch": "scf.if %is_first"}
        add = f"linalg.add {operands}"
        lines.append(f"{header[around]} {{ {add} }}" if around else add)
        names = {source[0], target[0]}
        may_overlap |= len(names) == 1 and 0 < abs(source[1] - target[1]) < 3
        may_overlap |= len(names) == 2 and "%either" in names and "%t" not in names
        read, written = (arrays[name][row : row + 3] for name, row in (source, target))
        for _ in range({"": 1, "loop": 3, "branch": is_first}[around]):
            written += read
    text = program("\n".join(lines), ", %is_first: i1")
    if may_overlap:
        with pytest.raises(MeshError, match="may overlap"):
            after(text, PartitionPass())
        return
    module = after(text, PartitionPass(), tolerated=".")
    run = simulate(module, "main", [*inputs(), np.array(is_first)])
    np.testing.assert_array_equal(run.results, [a, b])
