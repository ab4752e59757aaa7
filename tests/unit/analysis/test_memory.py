"""Fusion, donation and peak memory, counted by hand."""

import pytest

from mesh_dialect import read_module
from mesh_dialect.analysis.donation import donated
from mesh_dialect.analysis.flops import vector_flops
from mesh_dialect.analysis.listings import Lister
from mesh_dialect.analysis.memory import Liveness, peak_bytes
from mesh_dialect.descriptions.registry import describe
from mesh_dialect.ir.shard_op import unannotated

T, ROW = "tensor<100x100xf32>", "tensor<100xf32>"
SIZE = 40_000
DONOR = "{jax.buffer_donor = true}"


def main(body, arguments=f"%x: {T}", results=T, before=""):
    function = f"func.func @main({arguments}) -> ({results}) {{ {body} }}"
    return read_module(f"mesh.mesh @m(shape = 2) {before} {function}").body.block.last_op


def dot(result, a, b):
    return f"{result} = stablehlo.dot_general {a}, {b}, contracting_dims = [1] x [0] : ({T}, {T}) -> {T}\n"


def total(result, a):
    return f"""{result}z = stablehlo.constant dense<0.0> : tensor<f32>
    {result} = stablehlo.reduce({a} init: {result}z) applies stablehlo.add across dimensions = [1]
        : ({T}, tensor<f32>) -> {ROW}\n"""


def fused(function):
    items = (item for item in Lister().function(function).walk() if item.is_free)
    values = {value for item in items for value in item.origin.results}
    return {v.name_hint for op in function.walk() for v in op.results if unannotated(v) in values}


def test_a_chain_into_a_reduction_is_never_written():
    body = f"""%wide = stablehlo.broadcast_in_dim %x, dims = [0] : ({ROW}) -> {T}
    %noted = mesh.shard %wide to <@m, [[0]]> : {T}
    %e = stablehlo.exponential %noted : {T}
    {total("%sum", "%e")} return %sum : {ROW}"""
    function = main(body, f"%x: {ROW}", ROW)
    assert fused(function) == {"wide", "noted", "e", "sumz"}
    assert peak_bytes(function) == 800
    assert Liveness(compiled=False).peak_bytes(function) == 2 * SIZE
    assert [vector_flops(op, describe(op)) for op in function.body.ops] == [
        0,
        0,
        10**5,
        0,
        10**4,
        0,
    ]


def test_a_dot_reads_memory_even_through_an_annotation():
    body = f"""%a = stablehlo.add %x, %x : {T}
    %noted = mesh.shard %a to <@m, [[0]]> : {T}
    %view = stablehlo.reshape %noted : ({T}) -> {T}
    %flipped = stablehlo.transpose %x, dims = [1, 0] : ({T}) -> {T}
    {dot("%d", "%view", "%flipped")} return %d : {T}"""
    assert fused(main(body)) == {"view", "flipped"}
    assert peak_bytes(main(body)) == 3 * SIZE


@pytest.mark.parametrize(
    "op, is_fused", [("negate %x", True), ("exponential %x", False), ("add %x, %y", False)]
)
def test_only_what_is_cheap_is_computed_in_two_kernels(op, is_fused):
    body = f"%a = stablehlo.{op} : {T} {total('%p', '%a')} {total('%q', '%a')} return %p, %q : {ROW}, {ROW}"
    assert ("a" in fused(main(body, f"%x: {T}, %y: {T}", f"{ROW}, {ROW}"))) == is_fused


def test_a_call_of_elementwise_ops_fuses_as_they_would():
    callee = f"func.func private @f(%x: {T}) -> {T} {{ %e = stablehlo.exponential %x : {T} return %e : {T} }}"
    body = f"%a = func.call @f(%x) : ({T}) -> {T} {total('%sum', '%a')} return %sum : {ROW}"
    assert peak_bytes(main(body, results=ROW, before=callee)) == SIZE + 400


@pytest.mark.parametrize("donor, tensors", [("", 2), (DONOR, 1)])
def test_only_a_donated_argument_is_updated_in_place(donor, tensors):
    body = f"""%i = stablehlo.constant dense<0> : tensor<i32>
    %new = stablehlo.dynamic_update_slice %x, %row, %i, %i
        : ({T}, tensor<1x100xf32>, tensor<i32>, tensor<i32>) -> {T}
    return %new : {T}"""
    function = main(body, f"%x: {T} {donor}, %row: tensor<1x100xf32>")
    assert Lister().work(list(function.body.ops)[1]).updated == 0
    assert peak_bytes(function) == tensors * SIZE + 400


def test_donors_take_the_free_results_of_their_type():
    arguments = (
        f"%a: {T} {DONOR}, %b: {T} {{tf.aliasing_output = 1 : i32}}, %c: {T} {DONOR}, %d: {ROW}"
    )
    function = main(f"return %d, %a, %b : {ROW}, {T}, {T}", arguments, f"{ROW}, {T}, {T}")
    assert donated(function) == {0: 2, 1: 1}


def test_a_tensor_lives_from_its_definition_to_its_last_use():
    body = dot("%a", "%x", "%x") + dot("%b", "%a", "%a") + dot("%c", "%b", "%a")
    function = main(f"{body} {dot('%d', '%c', '%c')} return %d : {T}", f"%x: {T} {DONOR}")
    assert [n // SIZE for n in Liveness().live_bytes(function).values()] == [2, 2, 3, 2, 1]


def test_a_loop_keeps_what_its_body_reads_and_does_not_copy_an_unchanged_carry():
    body = f"""%c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %r:2 = scf.for %i = %c0 to %c1 step %c1 iter_args(%s = %x, %same = %w) -> ({T}, {T}) {{
      {dot("%a", "%s", "%y")} scf.yield %a, %same : {T}, {T}
    }}
    return %r#0 : {T}"""
    assert peak_bytes(main(body, f"%x: {T} {DONOR}, %y: {T}, %w: {T}")) == 4 * SIZE


def test_a_call_holds_what_its_body_would_in_place():
    body = dot("%a", "%x", "%x") + dot("%b", "%a", "%a")
    callee = f"func.func private @f(%x: {T}) -> {T} {{ {body} return %b : {T} }}"
    call = f"%b = func.call @f(%x) : ({T}) -> {T}"
    assert peak_bytes(main(f"{body} return %b : {T}")) == 3 * SIZE
    assert peak_bytes(main(f"{call} return %b : {T}", before=callee)) == 3 * SIZE


def test_a_call_that_may_reuse_one_operand_and_keeps_another_holds_each_once():
    t = "tensor<100x100xf32>"
    module = read_module(f"""func.func private @add_to(%sum: {t}, %w: {t}) -> {t} {{
      %p = stablehlo.dot_general %w, %w, contracting_dims = [1] x [0] : ({t}, {t}) -> {t}
      %q = stablehlo.add %p, %w : {t}
      %r = stablehlo.dot_general %q, %w, contracting_dims = [1] x [0] : ({t}, {t}) -> {t}
      return %r : {t}
    }}
    func.func @main(%sum: {t} {{jax.buffer_donor = true}}, %w: {t}) -> {t} {{
      %r = func.call @add_to(%sum, %w) : ({t}, {t}) -> {t}
      return %r : {t}
    }}""")
    assert peak_bytes(module.body.block.last_op) == 3 * 40_000
