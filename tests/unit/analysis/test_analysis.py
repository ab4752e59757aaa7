"""Bytes, trips, FLOPs and memory: against the simulator, XLA's figures, and counting by hand."""

import json
import operator
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import shared

from mesh_dialect import MeshError, simulate
from mesh_dialect.analysis import flops
from mesh_dialect.analysis.summary import FIGURES, Costs, summarize
from mesh_dialect.analysis.trips import trip_count
from mesh_dialect.descriptions.control import is_loop
from mesh_dialect.dialects.reader import read_module

T = "tensor<6x5xf32>"
REDUCE = f"mesh.all_reduce %x on @m mesh_axes = [1] : {T} -> {T}"
REDUCE_BYTES = 2 * 2 * 120 // 3


def program(body, arguments=f"%x: {T}", mesh="2x3", before=""):
    main = f"func.func @main({arguments}) {{\n{body}\nreturn\n}}"
    return read_module(f"mesh.mesh @m(shape = {mesh})\n{before}\n{main}")


def main_of(module):
    return module.body.block.last_op


def trips_of(module):
    return trip_count(next(op for op in module.walk() if is_loop(op)))


def indices(*numbers):
    return "".join(f"%c{n} = arith.constant {n} : index\n" for n in numbers)


# Bytes


@pytest.mark.parametrize(
    "collective",
    [
        f"all_gather %x on @m mesh_axes = [1, 0] gather_axis = 1 : {T} -> tensor<6x30xf32>",
        f"all_slice %x on @m mesh_axes = [1] slice_axis = 0 : {T} -> tensor<2x5xf32>",
        f"all_reduce %x on @m mesh_axes = [0, 1] : {T} -> {T}",
        f"all_reduce %x on @m : {T} -> {T}",
        f"reduce_scatter %x on @m mesh_axes = [1] scatter_axis = 0 : {T} -> tensor<2x5xf32>",
        f"all_to_all %x on @m mesh_axes = [0] split_axis = 0 concat_axis = 1 : {T} -> "
        "tensor<3x10xf32>",
        f"shift %x on @m mesh_axes = [1] shift_axis = 1 offset = 1 rotate : {T} -> {T}",
        f"collective_permute %x on @m mesh_axes = [0, 1] target_axes = [1, 0] : {T}",
    ],
    ids=lambda text: text.split()[0],
)
def test_bytes_are_those_that_the_simulator_counts(collective):
    module = program(f"%y = mesh.{collective}")
    summary, run = summarize(module, "main"), simulate(module, "main", per_device=True)
    assert (summary.bytes_sent, summary.collectives) == (run.bytes_sent, run.collectives)
    assert summary.inexact == ()


def test_fractions_add_up_before_they_are_rounded():
    line = "mesh.all_reduce %x on @m mesh_axes = [1] : tensor<i8> -> tensor<i8>\n"
    summary = summarize(program(f"%a = {line} %b = {line}", "%x: tensor<i8>"), "main")
    assert (summary.bytes_sent, summary.figures()["bytes_sent"]) == (Fraction(8, 3), 3)


def test_calls_and_trips_multiply():
    module = program(
        indices(0, 2, 7)
        + f"scf.for %i = %c0 to %c7 step %c2 {{ func.call @twice(%x) : ({T}) -> () }}\n"
        + f"scf.for %i = %c7 to %c0 step %c2 {{ %never = {REDUCE} }}\n"
        + f"func.call @once(%x) : ({T}) -> ()",
        before=f"""
        func.func private @once(%x: {T}) {{ %y = {REDUCE} return }}
        func.func private @twice(%x: {T}) {{
          func.call @once(%x) : ({T}) -> ()
          func.call @once(%x) : ({T}) -> ()
          return
        }}""",
    )
    summary, run = summarize(module, "main"), simulate(module, "main", per_device=True)
    assert summary.bytes_sent == run.bytes_sent == 9 * REDUCE_BYTES
    assert list(Costs().transfers(main_of(module)).values()) == [summary.collectives] == [9]


@pytest.mark.slow
def test_a_deep_and_doubling_chain_of_calls_is_walked_once():
    def level(n):
        body = f"func.call @f{n - 1}(%x) : ({T}) -> ()\n" * 2 if n else f"%y = {REDUCE}"
        return f"func.func private @f{n}(%x: {T}) {{\n{body} return }}\n"

    module = program(f"func.call @f1500(%x) : ({T}) -> ()", before="".join(map(level, range(1501))))
    assert summarize(module, "main").collectives == 2**1500


def test_the_most_expensive_branch_counts():
    body = f"scf.if %p {{ %a = {REDUCE} }} else {{ %a = {REDUCE} %b = {REDUCE} }}"
    summary = summarize(program(body, f"%x: {T}, %p: i1"), "main")
    assert (summary.bytes_sent, summary.collectives) == (2 * REDUCE_BYTES, 2)


def test_time_follows_the_meshs_links():
    links = "2x3) {bandwidths = array<f64: 1.0, 80.0>, latencies = array<f64: 9.0, 0.5>} // "
    assert summarize(program(f"%y = {REDUCE}", mesh=links), "main").seconds == 0.5 + 160 / 80
    assert summarize(program(f"%y = {REDUCE}"), "main").seconds is None


UNKNOWN_LOOP = indices(0, 1) + "scf.for %i = %c0 to %n step %c1 "
DYNAMIC = "tensor<?x5xf32>"


@pytest.mark.parametrize(
    ("body", "options", "inexact", "message"),
    [
        (UNKNOWN_LOOP + "{ }", {}, (), None),
        (UNKNOWN_LOOP + f"{{ %y = {REDUCE} }}", {}, ("bytes_sent", "collectives"), "trip count"),
        (f"%y = {REDUCE}", {"mesh": "2x?"}, ("bytes_sent",), "`?` axis"),
        (
            f"%y = {REDUCE.replace(T, DYNAMIC)}",
            {"arguments": f"%x: {DYNAMIC}"},
            ("bytes_sent", "peak_bytes"),
            "`?` size",
        ),
        (f"func.call @main(%x, %n) : ({T}, index) -> ()", {}, FIGURES, "recursive"),
        ("func.call @f() : () -> ()", {"before": "func.func private @f()"}, FIGURES, "no body"),
    ],
)
def test_a_guess_is_named_with_the_figures_that_rest_on_it(body, options, inexact, message):
    function, costs = (
        main_of(program(body, **{"arguments": f"%x: {T}, %n: index"} | options)),
        Costs(),
    )
    assert costs.summary(function).inexact == inexact
    messages = [caveat.message for caveat in costs.caveats(function)]
    assert message in messages[0] if message else not messages


def test_an_unknown_function_is_an_error():
    with pytest.raises(MeshError, match="no function @other"):
        summarize(program(""), "other")


# Trips

COMPARE = {name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")}


def stablehlo_loop(start, direction, bound, step, mirrored):
    t = "tensor<i8>"
    return f"""
    %start = stablehlo.constant dense<{start}> : {t}
    %bound = stablehlo.constant dense<{bound}> : {t}
    %r:2 = stablehlo.while(%n = %bound, %i = %start) : {t}, {t}
    cond {{
      %go = stablehlo.compare {direction}, {"%n, %i" if mirrored else "%i, %n"}, SIGNED
          : ({t}, {t}) -> tensor<i1>
      stablehlo.return %go : tensor<i1>
    }} do {{
      %step = stablehlo.constant dense<{step}> : {t}
      %next = stablehlo.add %step, %i : {t}
      stablehlo.return %n, %next : {t}, {t}
    }}"""


def scf_loop(start, direction, bound, step, mirrored):
    predicate = direction.lower() if direction in ("EQ", "NE") else f"s{direction.lower()}"
    return f"""
    %start = arith.constant {start} : i8
    %bound = arith.constant {bound} : i8
    %step = arith.constant {-step} : i8
    %r:2 = scf.while (%n = %bound, %i = %start) : (i8, i8) -> (i8, i8) {{
      %go = arith.cmpi {predicate}, {"%n, %i" if mirrored else "%i, %n"} : i8
      scf.condition(%go) %i, %n : i8, i8
    }} do {{
    ^bb0(%j: i8, %m: i8):
      %next = arith.subi %j, %step : i8
      scf.yield %m, %next : i8, i8
    }}"""


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.sampled_from([stablehlo_loop, scf_loop]),
    st.integers(-20, 127),
    st.sampled_from(list(COMPARE)),
    st.integers(-20, 127),
    st.integers(-5, 5),
    st.booleans(),
)
def test_a_while_loop_runs_as_often_as_in_python(loop, start, direction, bound, step, mirrored):
    counter, expected = start, 0
    while COMPARE[direction](*((bound, counter) if mirrored else (counter, bound))):
        counter, expected = counter + step, expected + 1
        if not -128 <= counter < 128 or expected > 256:
            expected = None
            break
    assert trips_of(program(loop(start, direction, bound, step, mirrored))) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return %n, %next", "return %next, %next"),
        ("return %n, %next", "return %n, %step"),
        ("add %step, %i", "add %step, %n"),
        ("add %step, %i", "add %i, %i"),
        ("add %step, %i", "subtract %step, %i"),
        ("%i = %start", "%i = %x"),
    ],
)
def test_a_loop_that_is_no_plain_counter_has_no_count(old, new):
    loop = stablehlo_loop(1, "LT", 9, 1, False)
    assert trips_of(program(loop)) == 8
    assert trips_of(program(loop.replace(old, new), "%x: tensor<i8>")) is None


def test_a_bound_may_be_computed_from_the_mesh():
    body = indices(0, 1) + (
        "%n = mesh.mesh_shape @m axes = [1] : index\n%last = arith.subi %n, %c1 : index\n"
        "scf.for %i = %c0 to %last step %c1 { }"
    )
    assert (trips_of(program(body)), trips_of(program(body, mesh="2x?"))) == (2, None)


# FLOPs


def flops_of(op, **shapes):
    types = {name: f"tensor<{shape}xf32>" for name, shape in shapes.items()}
    arguments = ", ".join(f"%{name}: {type_}" for name, type_ in types.items())
    first = main_of(program("%r = " + op.format(**types), arguments)).body.block.first_op
    count, is_convolution = flops.flops_of(first)
    return (0, count) if is_convolution else (count, 0)


LINALG = " ins(%a, %b : {a}, {b}) outs(%c : {c}) -> {c}"


def generic(product):
    return (
        "linalg.generic {{indexing_maps = [affine_map<(i, k) -> (i, k)>, affine_map<(i, k) -> (k)>,"
        ' affine_map<(i, k) -> (i)>], iterator_types = ["parallel", "reduction"]}}'
        " ins(%a, %b : {a}, {b}) outs(%c : {c}) {{ ^bb0(%x: f32, %y: f32, %s: f32):"
        f" %p = {product} : f32 %t = arith.addf %p, %s : f32 linalg.yield %t : f32 }}}} -> {{c}}"
    )


def test_linalg_contractions_are_dots():
    assert flops_of("linalg.matmul" + LINALG, a="2x3", b="3x5", c="2x5") == (60, 0)
    assert flops_of("linalg.batch_matmul" + LINALG, a="7x2x3", b="7x3x5", c="7x2x5") == (420, 0)
    assert flops_of(generic("arith.mulf %y, %x"), a="2x3", b="3", c="2") == (12, 0)
    assert flops_of(generic("arith.subf %y, %x"), a="2x3", b="3", c="2") == (0, 0)


def test_one_convolution_counts_the_same_in_every_dialect():
    expected = (0, 2 * (2 * 4 * 5 * 7) * (3 * 2 * 11))
    shapes = {"a": "2x6x6x11", "b": "7x3x2x11", "c": "2x4x5x7"}
    stablehlo = (
        "stablehlo.convolution(%a, %b) dim_numbers = [b, 0, 1, f]x[o, 0, 1, i]->[b, 0, 1, f],"
        " window = {{}} {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}}"
        " : ({a}, {b}) -> {c}"
    )
    tosa = (
        "tosa.conv2d %a, %b, %bias {{pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>,"
        " dilation = array<i64: 1, 1>}} : ({a}, {b}, {bias}) -> {c}"
    )
    assert flops_of("linalg.conv_2d_nhwc_fhwc" + LINALG, **shapes) == expected
    assert flops_of(stablehlo, **shapes) == expected
    assert flops_of(tosa, **shapes, bias="7") == expected
    assert flops_of("linalg.pooling_nhwc_sum" + LINALG, a="2x6x6x7", b="3x2", c="2x4x5x7") == (0, 0)


@pytest.mark.parametrize(
    "name", ["megatron_block_sp", "gpt_scan_fsdp", "moe_ep", "convnet_dp", "decode_kv"]
)
def test_dot_flops_are_xlas(name):
    peers = json.loads(shared("models/peers.json").read_text())
    summary = summarize(read_module(shared(f"models/{name}.mlir").read_text()), "main")
    assert (summary.dot_flops, summary.inexact) == (peers[name]["dot_flops_unpartitioned"], ())


def test_one_model_counts_the_same_in_linalg_and_tosa():
    texts = [shared(f"models/torch_gpt2_{form}.mlir").read_text() for form in ("linalg", "tosa")]
    first, second = (summarize(read_module(text), "main").dot_flops for text in texts)
    assert first == second > 0
