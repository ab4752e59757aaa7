"""Programs in xDSL's stencil dialect, held against xDSL's own lowering or against NumPy."""

import itertools

import numpy as np
import pytest
from partitioning import after, collectives_in
from stencil_programs import check_program, judged, our_results, xdsl_passes, xdsl_results
from support import ROOT, peer_module, peer_tool, run_tool, shared
from xdsl.transforms.stencil_unroll import StencilUnrollPass

from mesh_dialect import (
    AnnotatePass,
    AutoshardPass,
    MeshWarning,
    PartitionPass,
    check,
    print_module,
    read_module,
    simulate,
)
from mesh_dialect.dialects.context import make_context
from mesh_dialect.passes.registry import PASSES

HEAD = """
mesh.mesh @m(shape = 3)
!f = !stencil.field<[-1,21]xf64>
!t = !stencil.temp<?xf64>
"""
SHARD = "mesh.shard {} to <@m, [[0]]> : {}"


def difference(result, source, type_="!t", out="!t"):
    """`source[i + 1] - source[i - 1]`"""
    return f"""{result} = stencil.apply(%in = {source} : {type_}) -> ({out}) {{
      %l = stencil.access %in[-1] : {type_}
      %r = stencil.access %in[1] : {type_}
      %d = arith.subf %r, %l : f64
      stencil.return %d : f64
    }}"""


def stepped(source, target):
    return np.concatenate([target[:1], source[2:] - source[:-2], target[-1:]])


def arrays(count, shape=(22,)):
    return list(np.random.default_rng(0).integers(-99, 99, (count, *shape)).astype(np.float64))


def partitioned_results(text, inputs, *passes):
    """What the arguments hold in the end, and the bytes of the halos."""
    module = after(text, *passes, PartitionPass())
    assert set(collectives_in(module)) <= {"shift"}
    results, run = our_results(module, inputs)
    return results, run.bytes_sent


def assert_equal(ours, theirs):
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seeds", [range(1, 5), pytest.param(range(25, 50), marks=pytest.mark.slow)], ids=str
)
def test_generated_programs_match_xdsl_and_send_only_halos(seeds):
    for seed, program, expected in judged(seeds):
        check_program(program, expected, in_stages=seed % 25 == 0)


@pytest.mark.slow
def test_generated_programs_on_thin_tiles_match_xdsl():
    for _, program, expected in judged(range(15), is_thin=True):
        check_program(program, expected)


@pytest.mark.slow
def test_xdsl_lowers_the_local_applies_to_the_same_values():
    for _, program, expected in judged(range(4), is_thin=True):
        local = print_module(after(print_module(program.annotated()), PartitionPass()))
        assert "stencil.apply" in local
        lowered = xdsl_passes(local, ["canonicalize", "convert-stencil-to-ll-mlir"])
        assert "stencil." not in print_module(lowered)
        assert_equal(our_results(lowered, program.inputs())[0], expected)


@pytest.mark.parametrize("export", ["convert-mesh-to-mpi", "convert-mesh-to-shard"])
def test_llvm_gets_the_local_apply_as_linalg_without_a_copy(export):
    text = STEP.replace(
        "%t = stencil.load %u", f"%x = {SHARD.format('%u', '!f')} %t = stencil.load %x"
    )
    printed = print_module(after(print_module(after(text, PartitionPass())), PASSES[export]()()))
    assert "linalg.generic" in printed and "%u: memref<8xf64>" in printed
    assert "stencil" not in printed and "alloc_tensor" not in printed
    run_tool(peer_tool("mlir-opt-22"), "-", stdin=printed).check_returncode()


def test_the_shared_example_sends_one_point_to_each_neighbour():
    u, v = arrays(2, (66,))
    text = shared("mlir/stencil-dialect.mlir").read_text().replace("@lap", "@main")
    results, sent = partitioned_results(text, [u, v])
    assert_equal(results, [u, np.concatenate([v[:1], u[2:] + u[:-2], v[-1:]])])
    assert sent == 16


@pytest.mark.slow
def test_the_wave_equation_matches_xdsl():
    text = (ROOT / "examples/wave.mlir").read_text()
    inputs = [array / 99 for array in arrays(4, (65, 51))]
    plain = "\n".join(line for line in text.splitlines() if "mesh.shard" not in line)
    (expected,) = xdsl_results([(plain.replace("%tiles", "%u0").replace("@wave", "@main"), inputs)])
    results, sent = partitioned_results(text.replace("@wave", "@main"), inputs)
    assert_equal(results, expected)
    assert sent == 20 * 2 * 2 * (33 + 26) * 8


@pytest.mark.slow
def test_the_wave_equation_runs_as_native_code():
    peer_module("mpi4py")
    peer_tool("mlir-runner-22")
    done = run_tool("mesh-run", ROOT / "examples/wave.mlir", "--backend", "llvm", "--check")
    assert "devices 0..3 with LLVM" in done.stdout and "check passed" in done.stdout, done.stderr


STEP = f"""{HEAD}
func.func @main(%u: !f, %v: !f) {{
  %t = stencil.load %u : !f -> !t
  {difference("%s", "%t")}
  stencil.store %s to %v(<[0], [20]>) : !t to !f
  return
}}"""


@pytest.mark.parametrize(
    ("value", "type_", "before"),
    [
        ("%u", "!f", "%t = stencil"),
        ("%v", "!f", "%t = stencil"),
        ("%t", "!t", "%s = stencil"),
        ("%s", "!t", "stencil.store"),
    ],
)
def test_any_one_annotation_splits_all(value, type_, before):
    start, rest = STEP.split(before)
    text = f"{start} %x = {SHARD.format(value, type_)}\n{before}{rest.replace(value + ' ', '%x ').replace(value + '(', '%x(')}"
    u, v = arrays(2)
    results, sent = partitioned_results(text, [u, v])
    assert_equal(results, [u, stepped(u, v)])
    assert sent == 16


@pytest.mark.parametrize(
    ("source", "target"),
    [("-1,21", "0,30"), ("-1,21", "0,400"), ("-1,400", "0,20"), ("-20,21", "0,41")],
)
@pytest.mark.parametrize("stored", ["%s", "%t"])
def test_fields_with_very_different_bounds_get_a_warning(source, target, stored):
    text = f"""{HEAD}
    !u = !stencil.field<[{source}]xf64>
    !v = !stencil.field<[{target}]xf64>
    func.func @main(%x: !u, %y: !v) {{
      %u = {SHARD.format("%x", "!u")}
      %v = {SHARD.format("%y", "!v")}
      %t = stencil.load %u : !u -> !t
      {difference("%s", "%t")}
      stencil.store {stored} to %v(<[0], [20]>) : !t to !v
      return
    }}"""
    module = read_module(text)
    with pytest.warns(MeshWarning, match="dimension 0 .* fields have very different bounds"):
        PartitionPass().apply(make_context(), module)
    assert "mesh.unlike_bounds" not in print_module(module)
    assert check(read_module(text), module, "main").bytes_sent > 0


def test_a_plan_names_fields(tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text('[mesh]\nshape = [4]\n[[argument]]\nname = "u"\nsharding = [[0]]\n')
    u, v = arrays(2)
    results, sent = partitioned_results(STEP, [u, v], AnnotatePass(str(plan)))
    assert_equal(results, [u, stepped(u, v)])
    assert sent == 16


def test_autoshard_writes_a_plan_for_the_original(tmp_path):
    text = STEP.replace("21]", "4000001]").replace("[20]", "[4000000]").replace("mesh.mesh", "//")
    plan = str(tmp_path / "plan.toml")
    search = AutoshardPass(machine="cpu", devices=4, quiet=True, write_plan=plan)
    for annotate in (search, AnnotatePass(plan)):
        module = after(text, annotate, PartitionPass(machine="cpu"))
        assert collectives_in(module) == {"shift": 2}
        assert "%u: memref<1000001xf64>, %v: memref<1000001xf64>" in print_module(module)


@pytest.mark.parametrize("annotated", ["%a", "%fa", "%u"])
def test_memrefs_of_unknown_size_take_that_of_their_cast(annotated):
    types = {"%a": "memref<?xf64>", "%fa": "!stencil.field<?xf64>", "%u": "!f"}
    lines = {
        value: f"{value}_ = {SHARD.format(value, type_)}" * (value == annotated)
        for value, type_ in types.items()
    }
    a, fa, u = (value + "_" * (value == annotated) for value in types)
    text = f"""{HEAD}
    func.func @main(%a: memref<?xf64>, %b: memref<?xf64>) {{
      {lines["%a"]}
      %fa = stencil.external_load {a} : memref<?xf64> -> !stencil.field<?xf64>
      {lines["%fa"]}
      %u = stencil.cast {fa} : !stencil.field<?xf64> -> !f
      {lines["%u"]}
      %fb = stencil.external_load %b : memref<?xf64> -> !stencil.field<?xf64>
      %v = stencil.cast %fb : !stencil.field<?xf64> -> !f
      %t = stencil.load {u} : !f -> !t
      {difference("%s", "%t")}
      stencil.store %s to %v(<[0], [20]>) : !t to !f
      stencil.external_store %v to %b : !f to memref<?xf64>
      return
    }}"""
    u, v = arrays(2)
    results, sent = partitioned_results(text, [u, v])
    assert_equal(results, [u, stepped(u, v)])
    assert sent == 16


def test_a_load_keeps_what_the_field_held():
    text = f"""{HEAD}
    func.func @main(%x: !f, %v: !f) {{
      %u = {SHARD.format("%x", "!f")}
      %t = stencil.load %u : !f -> !t
      {difference("%s", "%t")}
      stencil.store %s to %u(<[0], [20]>) : !t to !f
      stencil.store %t to %v(<[3], [20]>) : !t to !f
      return
    }}"""
    u, v = arrays(2)
    results, _ = partitioned_results(text, [u, v])
    assert_equal(results, [stepped(u, u), np.concatenate([v[:4], u[4:21], v[21:]])])


def test_a_time_loop_calls_a_step_and_returns_the_last_field():
    text = f"""{HEAD}
    !any = !stencil.field<?xf64>
    func.func private @step(%x: !any, %y: !any) {{
      %u = stencil.cast %x : !any -> !f
      %v = stencil.cast %y : !any -> !f
      %t = stencil.load %u : !f -> !t
      {difference("%s", "%t")}
      stencil.store %s to %v(<[0], [20]>) : !t to !f
      return
    }}
    func.func @main(%x: !any, %v: !any) -> !any {{
      %u = {SHARD.format("%x", "!any")}
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %new, %old = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %u, %b = %v) -> (!any, !any) {{
        func.call @step(%a, %b) : (!any, !any) -> ()
        scf.yield %b, %a : !any, !any
      }}
      return %new : !any
    }}"""
    u, v = arrays(2)
    run = simulate(after(text, PartitionPass()), "main", [u, v])
    v = stepped(u, v)
    u = stepped(v, u)
    v = stepped(u, v)
    assert_equal(run.results, [v, u, v])
    assert run.bytes_sent == 3 * 16


def test_a_loop_may_annotate_the_fields_that_it_swaps():
    text = f"""{HEAD}
    func.func @main(%u: !f, %v: !f) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c2 = arith.constant 2 : index
      %last:2 = scf.for %i = %c0 to %c2 step %c1 iter_args(%x = %u, %b = %v) -> (!f, !f) {{
        %a = {SHARD.format("%x", "!f")}
        %t = stencil.load %a : !f -> !t
        {difference("%s", "%t")}
        stencil.store %s to %b(<[0], [20]>) : !t to !f
        scf.yield %b, %a : !f, !f
      }}
      return
    }}"""
    u, v = arrays(2)
    results, sent = partitioned_results(text, [u, v])
    assert_equal(results, [stepped(stepped(u, v), u), stepped(u, v)])
    assert sent == 2 * 16


def test_temps_are_arguments_and_results():
    wide = "!stencil.temp<[-1,21]xf64>"
    narrow = "!stencil.temp<[0,20]xf64>"
    text = f"""{HEAD}
    func.func @main(%x: {wide}) -> {narrow} {{
      %t = {SHARD.format("%x", wide)}
      {difference("%s", "%t", wide, narrow)}
      return %s : {narrow}
    }}"""
    (u,) = arrays(1)
    assert_equal(simulate(after(text, PartitionPass()), "main", [u]).results, [u[2:] - u[:-2]])


def test_a_combine_leaves_the_other_half_of_an_extra_result():
    text = f"""{HEAD}
    func.func @main(%x: !f, %v: !f, %w: !f) {{
      %u = {SHARD.format("%x", "!f")}
      %t = stencil.load %u : !f -> !t
      {difference("%s", "%t")}
      %both, %half = stencil.combine 0 at 9 lower = (%t : !t) upper = (%s : !t) upperext = %s : !t : !t, !t
      stencil.store %both to %v(<[0], [20]>) : !t to !f
      stencil.store %half to %w(<[0], [20]>) : !t to !f
      return
    }}"""
    u, v, w = arrays(3)
    results, _ = partitioned_results(text, [u, v, w])
    both = np.concatenate([v[:1], u[1:10], stepped(u, v)[10:]])
    assert_equal(results, [u, both, np.concatenate([w[:10], stepped(u, w)[10:]])])


def test_a_dynamic_access_gets_the_halo_of_its_bounds():
    text = f"""{HEAD}
    func.func @main(%x: !f, %v: !f, %w: !f) {{
      %u = {SHARD.format("%x", "!f")}
      %t = stencil.load %u : !f -> !t
      %wind = stencil.load %w : !f -> !t
      %s = stencil.apply(%a = %t : !t, %b = %wind : !t) -> (!t) {{
        %i = stencil.index 0 <[0]>
        %speed = stencil.access %b[0] : !t
        %whole = arith.fptosi %speed : f64 to i64
        %by = arith.index_cast %whole : i64 to index
        %from = arith.addi %i, %by : index
        %value = stencil.dyn_access %a[%from] in <[-1]> : <[1]> : !t
        stencil.return %value : f64
      }}
      stencil.store %s to %v(<[0], [20]>) : !t to !f
      return
    }}"""
    u, v, w = arrays(3)
    w = w % 3 - 1
    results, sent = partitioned_results(text, [u, v, w])
    moved = u[np.arange(1, 21) + w[1:21].astype(int)]
    assert_equal(results, [u, np.concatenate([v[:1], moved, v[-1:]]), w])
    assert sent == 16


def test_an_unrolled_body_counts_once(tmp_path):
    module = xdsl_passes(STEP, ["shape-inference"])
    StencilUnrollPass((4,)).apply(make_context(), module)
    text = print_module(module).replace("%t = stencil.load %u", "%t = stencil.load %x")
    text = text.replace("%t = ", f"%x = {SHARD.format('%u', '!stencil.field<[-1,21]xf64>')}\n%t = ")
    assert "unroll" in text
    u, v = arrays(2)
    results, sent = partitioned_results(text, [u, v])
    assert_equal(results, [u, stepped(u, v)])
    assert sent == 16


@pytest.mark.slow
def test_a_box_of_225_points_gets_one_halo_with_corners():
    field = "!stencil.field<[-7,152]x[-7,143]xi64>"
    temp = "!stencil.temp<?x?xi64>"
    terms = "".join(
        f"%p{n} = stencil.access %a{list(at)} : {temp}\n%s{n + 1} = arith.subi %p{n}, %s{n} : i64\n"
        for n, at in enumerate(itertools.product(range(-7, 8), repeat=2))
    )
    text = f"""mesh.mesh @m(shape = 2x2)
    func.func @main(%x: {field}, %v: {field}) {{
      %u = mesh.shard %x to <@m, [[0], [1]]> : {field}
      %t = stencil.load %u : {field} -> {temp}
      %s = stencil.apply(%a = %t : {temp}) -> ({temp}) {{
        %s0 = arith.constant 0 : i64
        {terms} stencil.return %s225 : i64
      }}
      stencil.store %s to %v(<[0, 0], [145, 136]>) : {temp} to {field}
      return
    }}"""
    u, v = (array.astype(np.int64) for array in arrays(2, (159, 150)))
    results, sent = partitioned_results(text, [u, v.copy()])
    windows = np.lib.stride_tricks.sliding_window_view(u, (15, 15)).reshape(145, 136, -1)
    v[7:-7, 7:-7] = windows @ (-1) ** np.arange(225)
    assert_equal(results, [u, v])
    assert sent == (94 * 89 - 80 * 75) * 8
