"""The programs that MLIR judges our kernels on, under any shardings of their tensors."""

import warnings
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA
from xdsl.dialects.builtin import ModuleOp

from mesh_dialect import (
    Mesh,
    MeshWarning,
    PartitionPass,
    PropagationPass,
    Sharding,
    check,
    print_module,
    read_module,
)
from mesh_dialect.dialects.context import make_context
from mesh_dialect.ir.attributes import Placement
from mesh_dialect.ir.mesh_op import MeshOp
from mesh_dialect.ir.shard_op import ShardOp
from mesh_dialect.ir.symbols import functions_of
from mesh_dialect.ir.types import is_tensor, shape_of


@cache
def functions_in(file):
    return functions_of(read_module((DATA / "kernels" / file).read_text()))


CASES = [
    (path.name, name)
    for path in sorted((DATA / "kernels").glob("*.mlir"))
    for name in functions_in(path.name)
]


@st.composite
def shardings(draw, shape):
    split = [[] for _ in shape]
    for axis in draw(st.permutations([0, 1])):
        place = draw(st.sampled_from([None, *(d for d, size in enumerate(shape) if size)]))
        if place is not None:
            split[place].append(axis)
    return Sharding(split)


def annotated(function, mesh, draw):
    """Its arguments and results get a sharding each, and so do some of the values in between."""
    function = function.clone()
    block = function.body.block
    inner = [result for op in block.ops if op.operands for result in op.results]
    for value in filter(is_tensor, (*block.args, *inner)):
        is_returned = value in block.last_op.operands
        if value in block.args or is_returned or draw(st.booleans()):
            shard = ShardOp(value, Placement("m", draw(shardings(shape_of(value)))))
            value.replace_uses_with_if(shard.result, lambda use, op=shard: use.operation is not op)
            if value in block.args:
                block.insert_op_before(shard, block.first_op)
            else:
                block.insert_op_after(shard, value.owner)
    return read_module(print_module(ModuleOp([MeshOp("m", mesh), function])))


def partitioned(module, *passes):
    """The module after the passes, each read back from its text, and what they warned of."""
    with warnings.catch_warnings(record=True, action="always", category=MeshWarning) as caught:
        for each in passes:
            module = module.clone()
            each.apply(make_context(), module)
            module = read_module(print_module(module))
    return module, {warning.message.message for warning in caught}


@pytest.mark.slow
@pytest.mark.parametrize(("file", "name"), CASES)
@settings(max_examples=5)
@given(data=st.data())
def test_any_shardings_keep_the_values(file, name, data):
    mesh = Mesh(data.draw(st.sampled_from([(2, 2), (2, 3), (4, 1)])))
    original = annotated(functions_in(file)[name], mesh, data.draw)
    direct, fallbacks = partitioned(original, PartitionPass())
    assert len(check(original, direct, name).devices) == mesh.size
    # Propagation annotates constant operands too, which must not hide them from the rules.
    staged, staged_fallbacks = partitioned(original, PropagationPass(), PartitionPass())
    assert staged_fallbacks == fallbacks
    check(original, staged, name)
