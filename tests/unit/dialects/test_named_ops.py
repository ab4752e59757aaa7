"""Each named linalg op against the linalg.generic that MLIR generalizes it to."""

import pytest
from judges import mlir_opt
from xdsl.ir import BlockArgument

from mesh_dialect.dialects.linalg.named_loops import (
    LOOP_NESTS,
    STRIDED_OPS,
    default_maps,
    window_count,
)
from mesh_dialect.dialects.linalg.structured import FUNCTION_OPS, STRUCTURED_OPS, structured
from mesh_dialect.dialects.printer import print_module
from mesh_dialect.dialects.reader import read_module

ONLY_19 = {name for name in LOOP_NESTS if "_transpose_" in name}
ONLY_22 = {
    "linalg.conv_2d_nchw_fchw_q",
    "linalg.conv_2d_nhwgc_gfhwc",
    "linalg.conv_2d_nhwgc_gfhwc_q",
}
STRIDES, DILATIONS = (2, 3, 1), (3, 1, 2)


def function(name, types, attributes=""):
    values = [f"%a{i}" for i in range(len(types))]
    arguments = ", ".join(f"{value}: {type_}" for value, type_ in zip(values, types, strict=True))
    return f"""func.func @"{name} {" ".join(types)}"({arguments}) -> {types[-1]} {{
      %r = {name} {attributes} ins({", ".join(values[:-1])} : {", ".join(types[:-1])})
          outs({values[-1]} : {types[-1]}) -> {types[-1]}
      return %r : {types[-1]}
    }}"""


def loop_nest(name, narrow, wide):
    count, maps, attributes = window_count(name), default_maps(name), ""
    if name in STRIDED_OPS:
        maps = default_maps(name, STRIDES, DILATIONS)
        lists = {"strides": STRIDES, "dilations": DILATIONS}
        entries = (
            f"{k} = dense<{list(v[:count])}> : tensor<{count}xi64>" for k, v in lists.items()
        )
        attributes = f"{{{', '.join(entries)}}}"
    last_indices = list(range(1, maps[0].num_dims + 1))
    types = []
    for number, map_ in enumerate(maps):
        shape = "".join(f"{index + 1}x" for index in map_.eval(last_indices, []))
        if number == len(maps) - 1:
            types.append(f"tensor<{shape}{wide}>")
        else:
            types.append(f"tensor<{shape}{narrow}>" if shape else wide)
    return function(name, types, attributes)


def programs(absent):
    for name in sorted(LOOP_NESTS.keys() - absent):
        if name == "linalg.batch_reduce_matmul":  # MLIR builds an invalid body for mixed types
            yield loop_nest(name, "f32", "f32")
            continue
        yield loop_nest(name, "i8", "i32")
        if "unsigned" not in name:
            yield loop_nest(name, "f16", "f32")
    for name, count in FUNCTION_OPS.items():
        elements = ["i32"] if "unsigned" in name else ["f32"]
        elements += ["i32"] if count == 2 and name[7:] not in ("powf", "div_unsigned") else []
        for element in elements:
            types = [f"tensor<2x3x{element}>"] * (count + 1)
            yield function(name, ["tensor<2x3xi1>", *types[1:]] if count == 3 else types)
    yield function("linalg.matmul", ["tensor<2x2xi1>"] * 3)
    yield function("linalg.matmul", ["tensor<2x2xcomplex<f32>>"] * 3)
    for pair in ("f32 i8", "i64 i8", "index i32", "f64 bf16", "i1 f32"):
        yield function("linalg.copy", [f"tensor<3x{element}>" for element in pair.split()])


def views(module):
    for op in module.walk():
        if op.name in STRUCTURED_OPS:
            yield op, structured(op)


def formula(value):
    if isinstance(value, BlockArgument):
        return value.index, value.type
    return value.op.name, value.type, [formula(operand) for operand in value.op.operands]


@pytest.mark.slow
@pytest.mark.parametrize(("version", "absent"), [(19, ONLY_22), (22, ONLY_19)])
def test_maps_iterators_and_bodies_are_mlirs(version, absent):
    text = "\n".join(programs(absent))
    ours = list(views(read_module(text)))
    theirs = list(views(read_module(mlir_opt(version, text, "--linalg-generalize-named-ops"))))
    assert len(ours) > 130
    for (op, view), (generic, expected) in zip(ours, theirs, strict=True):
        assert generic.name == "linalg.generic"
        if (version, op.name) == (19, "linalg.conv_3d_ncdhw_fcdhw"):
            continue  # LLVM 19 numbers this op's loops in another order
        assert (view.maps, view.iterators) == (expected.maps, expected.iterators), op.name
        yielded = [formula(each.body.last_op.operands[0]) for each in (view, expected)]
        assert yielded[0] == yielded[1], op.name


@pytest.mark.slow
@pytest.mark.parametrize(("version", "absent"), [(19, ONLY_22), (22, ONLY_19)])
def test_named_ops_round_trip_in_both_forms(version, absent):
    custom = mlir_opt(version, "\n".join(programs(absent)))
    for source in (custom, mlir_opt(version, custom, "--mlir-print-op-generic")):
        module = read_module(source)
        for generic in (False, True):
            assert mlir_opt(version, print_module(module, generic)) == custom
