"""`Rule.parse`, on ops that only these tests and examples/custom_halo.py define."""

import math
import os
import runpy
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from partitioning import collectives_in, tensor
from support import ROOT
from xdsl.dialects.builtin import IntegerAttr, i64
from xdsl.ir import Dialect
from xdsl.irdl import IRDLOperation, irdl_op_definition, var_operand_def, var_result_def

from mesh_dialect import (
    Machine,
    MeshError,
    PartitionPass,
    Rule,
    Window,
    check,
    print_module,
    read_module,
    register_kernel,
    register_rule,
)
from mesh_dialect.analysis.summary import summarize
from mesh_dialect.dialects.context import make_context
from mesh_dialect.ir.types import shape_of

EXAMPLE = runpy.run_path(str(ROOT / "examples/custom_halo.py"))


@irdl_op_definition
class AnyOp(IRDLOperation):
    name = "mine.op"
    inputs = var_operand_def()
    outputs = var_result_def()


def read(text):
    ctx = make_context()
    ctx.load_dialect(Dialect("mine", [AnyOp]))
    ctx.load_dialect(EXAMPLE["Radio"])
    return ctx, read_module(text, ctx=ctx)


def program(mesh, operands, result, name="mine.op", attributes=""):
    """Each operand and the result is a type, or a shape and its sharding."""
    types = [t if isinstance(t, str) else tensor(t[0]) for t in (*operands, result)]
    names = [f"%a{i}" for i in range(len(operands))]
    arguments, lines = ", ".join(map("{}: {}".format, names, types)), []
    for i, operand in enumerate(operands):
        if not isinstance(operand, str):
            lines.append(f"%s{i} = mesh.shard %a{i} to <@m, {operand[1]}> : {types[i]}")
            names[i] = f"%s{i}"
    return f"""mesh.mesh @m(shape = {mesh})
func.func @main({arguments}) -> {types[-1]} {{
  {" ".join(lines)}
  %y = "{name}"({", ".join(names)}) {attributes} : ({", ".join(types[:-1])}) -> {types[-1]}
  %r = mesh.shard %y to <@m, {result[1]}> : {types[-1]}
  return %r : {types[-1]}
}}"""


def partitioned(text, rule=None, kernel=None, **options):
    """Its values are checked if there is a kernel."""
    if rule is not None:
        register_rule(AnyOp.name)(rule if callable(rule) else lambda op: rule)
    ctx, original = read(text)
    module = read(print_module(PartitionPass(**options).apply_to_clone(ctx, original)[1]))[1]
    if kernel is not None:
        register_kernel(AnyOp.name)(kernel)
        assert not check(original, module, "main").notes
    return module


def own_op(module):
    return next(op for op in module.walk() if op.dialect_name() in ("mine", "radio"))


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("mesh", "shape", "sharding", "taps", "shifts"),
    [
        ("4", [3, 400], "[[], [0]]", 4, 1),
        ("3", [2, 100], "[[], [0]]", 2, 1),
        ("8", [61], "[[0]]", 20, 3),  # The halo is wider than two tiles.
        ("2x3", [5, 100], "[[0], [1]]", 4, 1),
        ("2x3", [3, 2, 100], "[[], [], [1, 0]]", 4, None),
        ("2", [4, 9], "[[0]]", 4, 0),
        ("2", ["?", 99], "[[], [0]]", 4, 1),
    ],
)
def test_the_example_exchanges_only_its_halo(mesh, shape, sharding, taps, shifts, portable):
    operands = [(shape, sharding), ([taps], "[]"), "index"]
    text = program(mesh, operands, (shape, sharding), "radio.modulate")
    module = partitioned(text, portable=portable)
    assert not check(read(text)[1], module, "main").notes
    if shifts is not None:
        assert collectives_in(module) == Counter(shift=shifts)


@st.composite
def slides(draw):
    size, stride = draw(st.integers(1, 7)), draw(st.integers(1, 3))
    padding = draw(st.tuples(*[st.integers(0, 5)] * 2))
    return draw(st.integers(size, 14)), size, stride, padding


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("WINDOW_EXAMPLES", 25)))
@given(slides(), slides(), st.sampled_from(["[[0], [1]]", "[[1, 0]]", "[[], [1]]"]), st.booleans())
def test_any_window_with_a_fill_an_aligned_operand_and_offsets(rows, columns, sharding, is_hooked):
    old = [rows[0], columns[0]]
    windows = [Window(*slide[1:], fill=0.5, operands=[1]) for slide in (rows, columns)]
    new = [window.places(size) for window, size in zip(windows, old, strict=True)]

    def kernel(op, gains, image, first_row=0, first_column=0):
        image = np.pad(image, [window.padding for window in windows], constant_values=0.5)
        views = sliding_window_view(image, [window.size for window in windows])
        views = views[:: windows[0].stride, :: windows[1].stride]
        weights = np.arange(1, views[0, 0].size + 1, dtype=np.float32).reshape(views.shape[2:])
        i, j = np.indices(views.shape[:2]) * is_hooked
        places = (3 * (i + first_row) + j + first_column).astype(np.float32)
        return (views * weights).sum(axis=(2, 3)) * gains + places

    def local(tile):
        assert [tile.size("y"), tile.size("x")] == [*shape_of(tile.result_types[0])]
        return tile.clone([*tile.operands, tile.offset("y"), tile.offset("x")])

    options = {
        "windows": dict(zip("yx", windows, strict=True)),
        "local": local if is_hooked else None,
    }
    text = program("2x3", [(new, sharding), (old, sharding)], (new, sharding))
    partitioned(text, Rule.parse("yx, yx -> yx", **options), kernel)


def test_a_window_beside_an_unevenly_split_reduction():
    def kernel(op, x):
        return sliding_window_view(x, 3, axis=1).max(axis=(0, 2))

    rule = Rule.parse(
        "ct -> t", reduce={"c": "max"}, neutral_padding=True, windows={"t": Window(3)}
    )
    module = partitioned(program("2x2", [([9, 41], "[[0], [1]]")], ([39], "[[1]]")), rule, kernel)
    assert shape_of(own_op(module).operands[0]) == (5, 22)


def normalize_heads(op, x):
    heads = x.reshape(*x.shape[:-1], op.attributes["heads"].value.data, -1)
    return (heads - heads.mean(axis=-1, keepdims=True)).reshape(x.shape)


def fewer_heads(tile):
    return tile.clone(heads=IntegerAttr(tile.size("h"), i64))


@pytest.mark.parametrize(
    ("devices", "local", "width"), [(2, fewer_heads, 12), (4, fewer_heads, 12), (2, None, 24)]
)
def test_a_packed_dimension_splits_between_heads_if_the_attribute_follows(devices, local, width):
    x = [5, 24], "[[], [0]]"
    rule = Rule.parse("_(hd) -> _(hd)", sizes={"h": 6}, whole="d", local=local)
    text = program(devices, [x], x, attributes="{heads = 6}")
    assert shape_of(own_op(partitioned(text, rule, normalize_heads)).results[0]) == (5, width)


def test_a_packed_size_may_come_from_another_operand():
    def kernel(op, x, gains):
        return (x.reshape(len(x), len(gains), -1) * gains[:, None]).sum(axis=1)

    text = program(2, [([3, 20], "[[], [0]]"), ([4], "[[0]]")], ([3, 5], "[], partial = sum[0]"))
    rule = Rule.parse("b(hd), h -> bd", reduce={"h": "sum"})
    assert not collectives_in(partitioned(text, rule, kernel))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (([7], "[]"), ([7], "[]"), ([], "[]")),
        (([5, 3, 7], "[[0], [1]]"), ([3, 7], "[[1]]"), ([5, 3], "[[0], [1]]")),
        (([5, 1, 7], "[[0]]"), ([1, 3, 7], "[[], [1]]"), ([5, 3], "[[0], [1]]")),
    ],
)
def test_any_rank_broadcasts_as_numpy_does(left, right, result):
    text, rule = program("2x2", [left, right], result), Rule.parse("...k, ...k -> ...")
    assert not collectives_in(partitioned(text, rule, lambda op, a, b: (a * b).sum(axis=-1)))


def test_any_rank_may_be_reduced():
    rule = Rule.parse("...c -> c", reduce={"...": "sum"}, neutral_padding=True)
    text = program("2x2", [([5, 3, 2], "[[0], [1]]")], ([2], "[], partial = sum[0, 1]"))
    assert not collectives_in(partitioned(text, rule, lambda op, x: x.sum(axis=(0, 1))))


@pytest.mark.parametrize(("size", "tile"), [(6, 6), (5, 10)])
def test_a_letter_that_scales_splits_only_evenly(size, tile):
    text = program(2, [([size], "[[0]]")], ([2 * size], "[[0]]"))
    module = partitioned(text, Rule.parse("t -> t"), lambda op, x: x.repeat(2))
    assert shape_of(own_op(module).results[0]) == (tile,)


@pytest.mark.parametrize(("operands", "size"), [([], 7), ([(["?"], "[[0]]")], "?")])
def test_offsets_of_an_op_without_operands_and_of_an_unknown_size(operands, size):
    def kernel(op, *given):
        count = shape_of(op.results[0])[0] or len(given[0])
        return np.arange(count, dtype=np.float32) + sum(given[len(operands) :])

    def local(tile):
        return tile.clone([*tile.operands, tile.offset("i")])

    rule = Rule.parse("i" * len(operands) + " -> i", local=local)
    assert not collectives_in(partitioned(program(3, operands, ([size], "[[0]]")), rule, kernel))


@pytest.mark.parametrize("heavy", [False, True])
def test_flops_are_reported_and_make_the_solver_share_the_work(heavy):
    def with_flops(each):
        def rule(op):
            flops = each * math.prod(shape_of(op.results[0]))
            return Rule.parse("ab -> ab", heavy=heavy, flops=flops)

        whole = [64, 8], "[]"
        text = program(4, [whole], whole).replace(
            "%y to <@m, []>", "%y to <@m, []> annotate_for_users"
        )
        module = partitioned(text, rule, machine="h100-80gb")
        return shape_of(own_op(module).results[0]), summarize(
            module, "main", Machine.load("h100-80gb")
        )

    (cheap_tile, cheap), (tile, costly) = with_flops(1), with_flops(10**10)
    assert math.prod(tile) == 128 and (heavy or cheap_tile == (64, 8))
    assert costly.figures()["dot_flops"] == 128 * 10**10 * heavy
    assert costly.compute_seconds > 100 * cheap.compute_seconds


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a(b -> a", {}, "expected a rule such as"),
        ("a() -> a", {}, "expected a rule such as"),
        ("..a -> a", {}, "expected a rule such as"),
        ("...a... -> a", {}, "twice"),
        ("... -> ...", {"reduce": {"...": "sum"}}, "a result has a letter that is reduced"),
        ("ab -> a", {"sizes": {"b": 2}}, "not in parentheses"),
        ("(ab) -> a", {"sizes": {"b": 0}}, "positive integer"),
        ("a -> a", {"windows": {"b": Window(2)}}, "has no letter 'b'"),
        ("a -> a", {"windows": {"a": 3}}, "needs a Window"),
        ("ab -> a", {"windows": {"b": Window(2)}}, "no dimension of a result"),
        ("b, a -> a", {"windows": {"a": Window(2)}}, "no operand 0 with 'a'"),
        ("a -> a", {"windows": {"a": Window(2, 1, (1, 0), 1)}, "linear": [[0]]}, "not linear"),
        (
            "ab -> ab",
            {"windows": {"a": Window(2, 1, (1, 0), 1), "b": Window(2, 1, (1, 0), 2)}},
            "different fills",
        ),
        ("a -> a", {"flops": -1}, "flops"),
        ("a -> a", {"local": "hook"}, "function of a Tile"),
    ],
)
def test_a_malformed_rule_says_why(text, options, message):
    with pytest.raises(ValueError, match=message):
        Rule.parse(text, **options)


@pytest.mark.parametrize(
    "fields", [(0,), (2, 0), (2, 1, 1), (2, 1, (-1, 0)), (2, 1, (0, 0), "0"), (2, 1, (0, 0), 0, 1)]
)
def test_a_malformed_window_is_refused(fields):
    with pytest.raises(ValueError, match="a window's"):
        Window(*fields)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("abc... -> ab", {}, "another rank than tensor<4x12xf32>"),
        ("ab, c -> ab", {}, "another number of operands: 2, not 1"),
        ("a(bc) -> a(bc)", {}, "give `sizes` for all but one of 'b', 'c'"),
        ("a(bc) -> a(bc)", {"sizes": {"b": 5}}, "size 12, not a multiple of 5"),
        ("a... -> ...a", {}, "has the sizes 4 and 12"),
        ("ab -> ab", {"windows": {"b": Window(3)}}, "'b' has 10 and 12 rows of results"),
        ("ab -> ab", {"local": lambda tile: None}, r"values of \[tensor<2x12xf32>\], got None"),
        ("ab -> ab", {"local": lambda tile: tile.offset("z")}, "has no letter 'z'"),
        ("ab -> ab", {"local": lambda tile: tile.clone(n=i64)}, "no attribute 'n'"),
        ("ab", {}, "in the rule for mine.op: expected a rule"),
    ],
)
def test_a_rule_that_does_not_fit_is_an_error_at_the_op(text, options, message):
    x = [4, 12], "[[0]]"
    with pytest.raises(MeshError, match=f":4:.*{message}"):
        partitioned(program(2, [x], x), lambda op: Rule.parse(text, **options))
